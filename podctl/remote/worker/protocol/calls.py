"""The agent's calls, declared once.

The control node writes `agent.call(calls.has_match, pattern=…)`, and the worker marks its function with
`@implements(calls.has_match)`. So mypy checks both ends against the signatures here.

Arguments and results travel as JSON, except for a `payload` or a result of `bytes`. A `report` callback stays
on the control node, and receives progress lines. An `attempt` is a folder under `~/.podctl/runs`.
"""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence, TypedDict, TypeVar

if TYPE_CHECKING:  # Most calls need none of them.
    from .facts import (
        FreeResult,
        HealthFacts,
        QueueFacts,
        Removal,
        RunOutputs,
        TpuFacts,
        TpuHolder,
        WorkerFacts,
    )
    from .orders import Endpoint, Orders
    from .state import RunnerReport

Call = TypeVar("Call", bound=Callable[..., Any])
Report = Callable[[str], None]


def implements(declared: Call) -> Callable[[Call], Call]:
    return lambda function: function


# Before a launch


def describe(*, python_versions: list[str]) -> WorkerFacts:
    """Describe the worker without opening its accelerator."""


def tpu_worker_in_metadata(*, server: str) -> int | None:
    """Return the worker's index in its TPU slice, from the metadata server that JAX reads too."""


def why_it_may_not_delete(*, permission: str, test_url: str, pod_url: str, server: str) -> str | None:
    """Return why the VM's service account may not delete the pod, or None if no reason is known."""


def has_match(*, pattern: str) -> bool: ...


def has_checkpoints(*, folder: str) -> bool: ...


def leave_marker(*, path: str) -> None: ...


def sees_marker(*, path: str) -> bool: ...


def remove_marker(*, path: str) -> None: ...


# Transfers, one at a time


class CheckedMirror(TypedDict):
    folder: str
    is_current: bool


def is_folder(*, path: str) -> bool: ...


def check_mirror(*, folder: str, name: str) -> CheckedMirror:
    """Return the folder's absolute path, and whether it already holds the tree called `name`."""


def plan_mirror(*, folder: str, name: str, keeps_changes: bool, payload: bytes) -> list[int]:
    """Begin to receive the tree that `payload` lists. Return the indices of the entries that must be sent."""


def kept_by_mirror() -> list[str]:
    """Return the paths that were not replaced because of `keeps_changes`."""


def receive_chunk(*, payload: bytes) -> None: ...


def finish_mirror() -> int:
    """Return how many files and links changed."""


def offer_files(*, pattern: str) -> Sequence[Sequence[Any]]:
    """Return a `tree.Entry` for each file to pull. Only the last part of `pattern` may have wildcards."""


def offer_written(*, folder: str) -> Sequence[Sequence[Any]]:
    """Return a `tree.Entry` for each file in `folder` that is new or has changed since it was deployed."""


def select_files(*, indices: list[int]) -> None: ...


def send_chunk(*, start: int) -> bytes: ...


# Forwarding a transfer to other workers, after `plan_mirror`


class TransferKey(TypedDict):
    """One transfer's TLS credentials, in PEM. They are secret, and are never written to a disk."""

    certificate: str
    private_key: str


class ServeResult(TypedDict):
    endpoint: tuple[str, int] | None
    fault: str | None


class FetchResult(TypedDict):
    received: int  # total bytes. After a fault, `receive_chunk` continues from this offset.
    fault: str | None


def serve_peers(*, address: str | None, key: TransferKey) -> ServeResult:
    """Serve the tree's content to workers that have the key, until `leave_chain` is called."""


def fetch_from_peer(*, endpoint: tuple[str, int], key: TransferKey) -> FetchResult:
    """Receive from another worker for up to about a second. Call this until all content has arrived."""


def leave_chain() -> None: ...


# Environments. A `uv` argument is uv's entry in `uv.lock`.


def set_variables(*, variables: dict[str, str]) -> None:
    """Set environment variables for every process that this agent starts."""


def find_environment(*, name: str) -> str | None:
    """Return the environment's Python, or None if it is incomplete or its base interpreter is gone."""


def output_of(*, command: list[str], variables: dict[str, str]) -> str: ...


def build_environment(
    *,
    name: str,
    bundle: str,
    extra: str,
    python: str,
    uv: Mapping[str, Any],
    report: Report,
    requirements: list[str],
) -> str:
    """Install the trainer's packages and the recipe's `requirements`. Return the environment's Python."""


def build_user_environment(
    *,
    name: str,
    code: str,
    requirements: str | None,
    python: str,
    editable: bool,
    uv: Mapping[str, Any],
    report: Report,
    trainer: list[str] | None,
) -> str:
    """Install `requirements`, a file in `code`. Editable packages are reinstalled from this run's copy.

    `trainer` is a bundle and an extra, whose packages are installed first and keep their versions.
    """


def set_up(
    *, line: str, folder: str, variables: dict[str, str], python: str | None, report: Report
) -> None: ...


# Attempts


def reserve(*, run: str) -> str | None:
    """Reserve the worker and return None, or return the run that holds it or is next in its queue."""


def reserved_by() -> str | None: ...


def start_runner(*, attempt: str, files: dict[str, str], orders: Orders) -> Endpoint:
    """Start a runner, which waits for the other runners before it starts its command."""


def discard_runner(*, attempt: str) -> None:
    """Undo `start_runner`."""


def inspect(*, attempt: str) -> RunnerReport: ...


def request_stop(*, attempt: str, seconds: float) -> None: ...


def evict(*, attempt: str) -> None:
    """Kill the runner if it is frozen, which also ends its program."""


def request_profile(*, attempt: str, name: str, steps: int) -> str:
    """Return the folder that the trace will be written to."""


def forget_profile(*, attempt: str, name: str) -> None: ...


def read(*, attempt: str, name: str, offset: int) -> bytes:
    """Return the data after its 8-byte offset, which is later than `offset` if the log has rotated."""


def log_command(*, attempt: str) -> list[str]:
    """Return a command that follows the attempt's log when it is run on this worker."""


# The queue, on worker 0


def list_queue() -> QueueFacts: ...


def move_in_queue(*, folder: str, rank: float) -> bool:
    """Return False if the run is no longer waiting."""


# Housekeeping. With `is_dry`, nothing is removed.


def remove_run(*, folder: str, is_dry: bool) -> Removal | None:
    """Remove podctl's files from a run's folder under `~/.podctl/runs`. Refuse while its runner is alive."""


def remove_unused(*, keeping: list[str], only: list[str] | None, is_dry: bool) -> list[Removal]:
    """Remove unused bundles and environments, except those whose names contain an item of `keeping`."""


def list_files(*, folder: str) -> dict[str, int]:
    """Return the size of each file below `folder`. Links are neither followed nor listed."""


def claimed_by(*, path: str) -> str | None: ...


def remove_files(*, folder: str, names: list[str]) -> None:
    """Remove the files, and any folders that this leaves empty."""


# Before a pod is deleted


def is_on_own_disk(*, place: str, workers: int) -> bool: ...


def list_outputs(*, worker: int, workers: int) -> list[RunOutputs]: ...


def rescue_outputs(*, command: list[str], worker: int, workers: int) -> dict[str, str]:
    """Copy each run's outputs to storage, and return their destinations by run name."""


# Health


def examine(*, address: str | None, token: str) -> HealthFacts:
    """Collect health facts, and listen at `address` for other workers' `reach` until this agent exits."""


def spare_endpoint(*, address: str | None) -> tuple[str, int]:
    """Return the address at which other workers reach this one, and a free port on it."""


def clock() -> float: ...


def reach(*, targets: list[tuple[str, int, str]]) -> list[str | None]:
    """Connect to each (host, port, token), and return what went wrong for each, or None."""


def examine_tpu() -> TpuFacts: ...


def clear_tpu_lock(*, seconds: float) -> None:
    """Remove this user's libtpu lock file, waiting up to `seconds` for its holder to release it."""


def free_accelerator(*, listed: list[TpuHolder]) -> FreeResult:
    """End the `listed` processes that still hold the TPU, and then remove a lock that nobody holds."""
