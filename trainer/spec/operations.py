"""The operations, declared once. Each is a short job that the trainer's code does for a command.

podctl writes `request(operations.vocabulary_size, tokenizer=…)`, and the trainer marks its function with
`@implements(operations.vocabulary_size)`. So mypy checks both ends against the signatures here.

`python -m trainer.operations` takes one request as JSON. It prints messages as JSON Lines, and the last of
them has the reply or an error. Both ends always come from the same release. A launch waits for some
operations, so this module imports nothing slow, and recipes and their parts travel as plain settings.
"""

# mypy: disable-error-code="empty-body"
import json
import signal
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypedDict, TypeVar

from trainer.spec.errors import RequestError, WorkError

P = ParamSpec("P")
Reply = TypeVar("Reply")
Settings = dict[str, Any]
Report = dict[str, Any]  # a reply whose fields are defined by the code that makes or validates it

REQUEST_VARIABLE = "PODCTL_REQUEST"  # This holds the request if the process has no standard input.
MODEL_OPERATIONS = ("export_model", "generate_text", "evaluate_model")  # These load weights.


class KernelMeasurement(TypedDict, total=False):
    refusal: str  # A kernel that could not run has only this.
    kernel_errors: dict[str, float]
    seconds: float


class Message(TypedDict, total=False):
    note: str
    progress: str | Mapping[str, int]  # a line, or the keys `bytes`, `total_bytes` and maybe `documents`
    lanes: int  # the number of lanes that `preview` has read
    row: Report  # a row that `preview` shows
    versions: dict[str, str]  # the packages that `try_kernels` runs on
    measurement: list[KernelMeasurement]  # each worker's result for the next candidate of `try_kernels`
    summary: Any  # the reply
    error: Mapping[str, Any]  # the keys `message`, `hint` and `exit_status`


class Context(NamedTuple):
    send: Callable[[Message], None]
    files_root: str | None = None  # The user's files are looked for below this folder first.
    platform: str | None = None  # None if this process works alone, on the CPU
    devices: int = 1  # in the whole pod


class Request(NamedTuple, Generic[Reply]):
    operation: str
    arguments: Mapping[str, Any]

    def encode(self, variables: Mapping[str, str], platform: str | None = None, devices: int = 1) -> str:
        """The operation's process adds `variables` to its environment. This keeps secrets off its argv."""
        return json.dumps([self.operation, self.arguments, variables, platform, devices]) + "\n"


def request(operation: Callable[P, Reply], /, *none: P.args, **arguments: P.kwargs) -> Request[Reply]:
    return Request(operation.__name__, arguments)


Implementation = Callable[Concatenate[Context, P], Reply]


def implements(
    declared: Callable[P, Reply],
) -> Callable[[Implementation[P, Reply]], Implementation[P, Reply]]:
    return lambda function: function


class OperationDied(WorkError):
    """The process gave neither a reply nor an error."""

    def __init__(self, status: int | None) -> None:
        # A worker's shell reports a signal as 128 plus its number.
        number = -status if status and status < 0 else (status or 0) - 128
        self.signal = {member.value: member.name for member in signal.Signals}.get(number)
        ending = f"was killed by {self.signal}" if self.signal else f"ended with status {status}"
        super().__init__(f"The trainer's process {ending}.")


def reply_in(last: Message, status: int | None) -> Any:
    """Return the reply in a process's last message, or raise the error that ended the process."""
    if error := last.get("error"):
        kind = RequestError if error["exit_status"] == RequestError.exit_status else WorkError
        raise kind(error["message"], hint=error["hint"])
    if "summary" not in last:
        raise OperationDied(status)
    return last["summary"]


# `plan`


def compile_step(
    *, work: Settings, libtpu_flags: str | None, seconds: float, max_bytes: int | None
) -> Report:
    """If `libtpu_flags` is None, only partition the step, which needs no libtpu."""


def own_sizes(*, recipe: Settings, vocab_size: int) -> dict[str, float]: ...


def vocabulary_size(*, tokenizer: str) -> int: ...


# `data`


def preview(*, recipe: Settings, hosts: int, steps: int, max_rows: int | None) -> Report: ...


def check_data(*, recipe: Settings, reads_all: bool, jobs: int | None) -> Report: ...


def prepare(
    *, source: Settings, out: str, tokenizer: str | None, seed: int, shard_bytes: int, jobs: int | None
) -> Report: ...


# `export`, `generate` and `eval`. A `model` has the settings of a `ModelSpec`.


class Generated(TypedDict, total=False):  # Only a pod's first worker has the fields.
    text: str
    ids: list[int]
    has_stopped: bool


class SourceToScore(TypedDict):
    settings: Settings
    length: int | None
    is_chat: bool
    max_rows: int | None


def export_model(
    *, model: Settings, out: str, dtype: str | None, shard_bytes: int | None, base_text: str | None
) -> Report:
    """Write only the adapters if `shard_bytes` is None. `base_text` is then their base model's config."""


def generate_text(
    *, model: Settings, prompt: str | list[dict[str, str]], seed: int, sampling: Mapping[str, Any]
) -> Generated: ...


def evaluate_model(
    *, model: Settings, dtype: str | None, source: SourceToScore | None, tasks: Settings | None, cwd: str
) -> Report: ...


# `bench`


class TimedStep(TypedDict):
    seconds: float
    first_gradient_norm: float
    last_loss: float


class StepMeasurement(TypedDict):
    kernel_errors: dict[str, float]
    pod_step: TimedStep


class BenchResult(StepMeasurement):
    device_kind: str
    precision: str
    kernel_sizes: str
    kernels_agree: bool
    matmul_flops: float
    step_flops: float
    pod_step_flops: float
    collective_bytes_per_second: dict[str, float]


def bench() -> BenchResult: ...


def try_kernels(*, candidates: list[tuple[str, str]]) -> None:
    """Each candidate names a kernel and its sizes."""


def try_step() -> StepMeasurement:
    """Time a train step with the XLA flags and kernel sizes that the process's environment sets."""


# `launch`


def check_launch(
    *, checks: list[str], recipe: Settings, place: str, mesh: Mapping[str, int], has_saved: bool
) -> None:
    """Raise the `RequestError` that the trainer would raise."""


def newest_checkpoint(*, place: str) -> tuple[int | None, str | None]:
    """Return the newest complete step, and the id of the run that owns the folder."""


def add_pin(*, pin: tuple[str, int | None, str]) -> tuple[list[int], str | None]:
    """Return the saved steps, and why the pin could not be written."""


def remove_pin(*, pin: tuple[str, int | None, str]) -> None: ...
