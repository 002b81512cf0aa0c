"""A run's state at one moment, with its benchmark scores."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, GetPydanticSchema

from podctl.remote.worker.protocol.state import Restart
from podctl.runs.records.record import Attempt, Run
from podctl.runs.records.runner_state import for_pydantic
from podctl.stored import Stored
from trainer.spec.recipe.evaluation import metrics_in

FINAL, LAST_SEEN = "final.json", "seen.json"  # files in an attempt's folder
ENDED = ("stopped", "succeeded", "failed", "preempted")
_AS_WORKERS_TYPE = GetPydanticSchema(lambda hint, handler: handler(for_pydantic(hint)))


class Score(BaseModel):
    """One metric of one benchmark task."""

    step: int | None
    """The training step of the weights that were scored."""
    task: str
    """The task's name in lm-evaluation-harness."""
    metric: str
    """The metric's name, such as `acc_norm`."""
    filter: str
    """The harness's filter that extracted the answer from generated text, or `none`."""
    value: float | None
    """The score. Null if it is not a finite number."""
    stderr: float | None
    """Its standard error. Null if the harness gives none."""
    num_fewshot: int | None
    """Solved examples before each question. Null if the harness gives none, as for a group."""
    limit: int | None
    """The maximum number of documents scored. Null means all of them."""
    chat: bool
    """Whether the questions went through the chat template."""
    length: int
    """The context length, in tokens."""
    dtype: str
    """The type of the activations and matrix products."""


def scores_in(report: Mapping[str, Any]) -> Iterator[Score]:
    """Yield the scores in a `scores` event, or in the report of `podctl eval`."""
    for metric in metrics_in(report.get("results", {})):
        shots = report["n-shot"].get(metric.task)
        yield Score(step=report.get("step"), **metric._asdict(), num_fewshot=shots, **report["settings"])


State = Literal[
    "queued", "starting", "running", "stalled", "recovering", "stopped", "succeeded", "failed", "preempted"
]


class WorkerStatus(BaseModel):
    worker: int
    """The worker's number, from 0."""
    state: State | Literal["unreachable"]
    """The worker's state. In a failed run, the worker at fault is `failed` and the others are `stopped`."""
    phase: str | None = None
    """`staging`, `loading`, `joining`, `checking`, `reading data`, `restoring`, `compiling`, `training`,
    `evaluating`, `saving`, `exporting` or `exited`. Null while queued, and after the run has ended."""
    phase_seconds: float | None = None
    """Time spent in that phase so far."""
    step: int = 0
    """The last step that this worker finished."""
    loss: float | None = None
    """The loss of that step, over the whole pod's batch."""
    tokens_per_second: float | None = None
    """The whole pod's throughput in that step, as this worker timed it."""
    input_wait_seconds: float | None = None
    """How long the worker waited for input during that step."""
    step_seconds: float | None = None
    """The mean time of a recent step. Collectives make it about the same on every worker."""
    own_seconds: float | None = None
    """The part of a step spent on this host alone: Python between steps, input waits that the step did not
    hide, and time when the process was kept from running. It is a mean over at least 15 s and 5 steps, and
    null until there are that many."""
    device_memory_bytes: int | None = None
    """Peak memory use of the worker's fullest device. Null on a CPU."""
    device_memory_limit_bytes: int | None = None
    """That device's memory capacity. Null on a CPU."""
    host_memory_bytes: int | None = None
    """RAM in use on the host, by all processes."""
    host_memory_limit_bytes: int | None = None
    """The host's total RAM."""
    disk_free_bytes: int | None = None
    """Free space on the disk that holds the run's files."""
    heartbeat_age_seconds: float | None = None
    """Time since the worker's last heartbeat."""
    pid: int | None = None
    """The ID of the training process, while it is alive."""
    detail: str | None = None
    """Why the worker is unreachable or has vanished, or what it is staging."""


class HeldOutSource(BaseModel):
    loss: float
    """The mean loss on this source's held-out text."""
    bits_per_byte: float | None
    """The loss in bits per UTF-8 byte, comparable across tokenizers. Null except in `pretrain` and `sft`."""
    tokens: int
    """The number of held-out tokens, without padding."""
    fingerprint: str
    """A hash of those tokens. Runs with equal fingerprints were scored on the same text."""


class Snapshot(Stored):
    """`podctl status RUN --json` prints one object, or a list of them for a sweep or a recipe's stages.

    `launch`, `sweep`, `branch` and `resume` with `--json` print what `status --json` prints for the same
    name. They print it once the runs have ended or, with `--detach` or `--queue`, once they have started
    or been queued. A launch that `podctl stop` cancels before its start prints `null`.
    """

    FIX = "podctl does without it, and it is safe to delete."

    run: str
    """The run's name."""
    pod: str
    """The name of the pod that it last ran on."""
    state: State
    """A run is `stalled` while it seems to hang, while no worker can be reached, and between a fatal fault
    and the exit of its workers. It is `preempted` once its machines are gone and no watcher is replacing
    them. Without a reachable pod, the other fields keep the last values seen."""
    step: int
    """The last finished step."""
    steps: int
    """The planned number of steps, which is lower if the data ends first. 0 for your own program."""
    loss: float | None
    """The training loss of the last step. Null until there is one."""
    held_out_loss: float | None
    """The latest mean loss over all held-out text. Null until there is one."""
    tokens_per_second: float | None
    """The whole pod's throughput in the last step. Null until there is one."""
    checkpoint_step: int | None
    """The step of the newest complete checkpoint. Null until there is one."""
    checkpoint: str | None
    """That checkpoint's path."""
    held_out: dict[str, HeldOutSource] = Field(default_factory=dict)
    """The latest results of each held-out source, by the source's name."""
    export: str | None = None
    """The folder that the recipe's `export` has written. Null until it has."""
    has_started: bool = True
    """False while the run waits in the queue, and if it ended there."""
    skipped_records: int = 0
    """Bad records that all workers together had skipped by the last checkpoint."""
    skipped_steps: int = 0
    """Steps that `train.skip_spikes` has skipped."""
    left_out_examples: int = 0
    """Examples dropped as too long or for two equal answers, over all passes up to the last save."""
    truncated_examples: int = 0
    """Post-training examples cut to `data.sequence_length`, over all passes up to the last save."""
    task_metrics: dict[str, float] = Field(default_factory=dict)
    """The latest `accuracy`, `margin`, `reward`, `kl` and `completion_tokens`, where the task has them,
    and the `own/NAME` metrics of `train.loss`. Held-out values have the prefix `held_out_`."""
    scores: tuple[Score, ...] = ()
    """Benchmark scores, latest step first: the last that the recipe's `eval` produced, and all from
    `podctl eval RUN`. If the same thing was measured twice, the later result is kept."""
    notes: tuple[str, ...] = ()
    """The trainer's remarks about the data. `launch` prints them too."""
    warnings: tuple[str, ...] = ()
    """Recent warnings, such as a damaged checkpoint or a failing tracker. `launch` prints them too."""
    loss_curve: tuple[tuple[int, float], ...] = ()
    """Up to 64 pairs of a step and the mean loss since the previous pair."""
    eta_seconds: float | None = None
    """Time left at the pace of about the last 200 steps, including their saves and evaluations. Null
    before the second step, and after the end."""
    elapsed_seconds: float = 0
    """Time since the start, including recoveries but not the time that you kept the run stopped."""
    training_seconds: float = 0
    """Time spent in steps that were not later lost to a restart."""
    goodput: float | None = None
    """`training_seconds` / `elapsed_seconds`. Null before the first step, and for your own program."""
    mfu: float | None = None
    """Model FLOPs per second, without recomputation, over the pod's bfloat16 peak. Null except on a TPU."""
    restarts: int = 0
    """The number of automatic restarts so far."""
    restarts_left: int = 0
    """What remains of `--max-restarts`."""
    restart_causes: tuple[Annotated[Restart, _AS_WORKERS_TYPE], ...] = ()
    """The last 100 restarts, oldest first."""
    refused_flags: str | None = None
    """The default or tuned XLA flags, if the run could not start with them. A resume leaves them out."""
    stragglers: tuple[int, ...] = ()
    """Workers whose `own_seconds` exceeds the median's by more than a quarter of a step."""
    culprit: int | None = None
    """The worker at fault for a failure, stall or restart, if one can be named."""
    is_recoverable: bool = False
    """Whether the run has ended in a way that `podctl watch` can recover from."""
    has_diverged: bool = False
    """Whether the run failed because its loss diverged, as it would again after a plain resume."""
    undeleted: str | None = None
    """Why `--on-finish delete` left the pod running. Null otherwise."""
    cause: str | None = None
    """Why the run failed, stalled, restarted or lost work. A worker's fault starts with `worker N:`."""
    hint: str | None = None
    """What to do about it. While the pod is still to come, it holds the pod's state."""
    exit_status: int | None = None
    """The exit status of a `launch` that follows the run. Null until the run has ended."""
    workers: list[WorkerStatus]
    """The status of each worker. A figure that a worker has not reported is null."""

    @classmethod
    def blank(cls, run: str, pod: str, steps: int) -> "Snapshot":
        figures = ("loss", "held_out_loss", "tokens_per_second", "checkpoint_step", "checkpoint")
        known = {"run": run, "pod": pod, "state": "starting", "step": 0, "steps": steps, "workers": []}
        return cls.model_validate(dict.fromkeys(figures) | known)

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED

    @property
    def is_out_of_reach(self) -> bool:
        return all(worker.state == "unreachable" for worker in self.workers)

    def with_changes(self, **fields: object) -> "Snapshot":
        return self.model_copy(update=fields)

    def ended_as(self, state: State, cause: str | None, hint: str | None = None) -> "Snapshot":
        """Return a final snapshot for an end that no runner reported."""
        status = 0 if state == "stopped" else 1
        ending = self.with_changes(state=state, cause=cause, hint=hint, exit_status=status)
        return ending.with_changes(eta_seconds=None, stragglers=(), culprit=None, is_recoverable=False)


def final_snapshot(run: Run, attempt: Attempt) -> Snapshot | None:
    return Snapshot.load_or_warn(run.local_folder(attempt) / FINAL)


def furthest_worker(snapshot: Snapshot) -> int:
    """Choose the worker whose events are copied. All report the same metrics, so take the longest file."""
    best = max(
        snapshot.workers, key=lambda worker: (worker.state != "unreachable", worker.step), default=None
    )
    return best.worker if best else 0
