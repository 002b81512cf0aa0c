"""What a check of the workers found, and how to fix it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from podctl.remote.ranges import format_workers, group_workers
from podctl.remote.worker.protocol.facts import HealthFacts, TpuFacts, TpuHolder

Facts = TypeVar("Facts")
T = TypeVar("T")
Level = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    """`podctl doctor --json` prints a list of findings. Workers with the same finding share one object.

    The checks are:

    - `login`: A worker that cannot be reached is a problem.
    - `disk`: Under 2 GiB free is a problem, and under 10 GiB is a warning.
    - `clock`: A clock more than 2 s from this machine's is a warning.
    - `versions`: A system, kernel, `python3`, JAX, libtpu or torch that differs between workers is a
      warning.
    - `network`: A worker that cannot reach worker 0, or one of the 15 workers after it, is a problem.
    - `tpu`: Missing chips, a stale libtpu lock, and a process outside a run that holds the TPU are
      problems. An unwritable `/tmp/tpu_logs`, a low limit on locked memory, and disabled huge pages on v5e
      or later are warnings.
    """

    check: str
    """The name of the check."""
    level: Level
    """The severity. Any `problem` makes `doctor` exit with 1."""
    workers: list[int]
    """The workers that the finding applies to."""
    message: str
    """What was found."""
    fix: str | None = None
    """What to do about it, often a command. Null if there is nothing to do."""


def exec_line(pod: str, workers: Iterable[int], line: str) -> str:
    return f"podctl exec --pod {pod} --workers {format_workers(workers)} -- '{line}'"


def grouped(facts: Mapping[int, Facts], judge: Callable[[Facts], T | None]) -> Iterable[tuple[T, list[int]]]:
    """Group the workers by the result of `judge` on their facts, leaving out those with a falsy result."""
    verdicts = {index: judge(fact) for index, fact in facts.items()}
    return group_workers({index: verdict for index, verdict in verdicts.items() if verdict}).items()


_WANTS_HUGEPAGES = ("v5e", "v5p", "v6e", "tpu7x")
_MIN_LOCKED_BYTES = 64 << 30  # the limit that Google's own TPU runtime container gets


def tpu_findings(pod: str, facts: Mapping[int, HealthFacts], *, should_have_tpus: bool) -> Iterator[Finding]:
    has_tpus = should_have_tpus or any(fact["tpu_chips"] for fact in facts.values())
    for _, workers in grouped(facts, lambda fact: has_tpus and not fact["tpu_chips"]):
        fix = "Restart the machine, or create the pod again."
        yield Finding("tpu", "problem", workers, "there is no TPU on its PCI bus.", fix)
    for run, workers in grouped(
        facts, lambda fact: max((holder["run"] or "" for holder in fact["holders"]), default="")
    ):
        yield Finding("tpu", "ok", workers, f"in use by the run {run}")
    yield from holder_findings(pod, facts)
    yield from stale_lock_findings(pod, facts)
    yield from locked_memory_findings(pod, facts)
    for path, workers in grouped(facts, lambda fact: fact["blocked_logs"]):
        fix = f"Open it to all: {exec_line(pod, workers, f'sudo chmod -R a+w {path}')}"
        yield Finding("tpu", "warning", workers, f"libtpu cannot write its logs to {path}.", fix)
    for _, workers in grouped(
        facts, lambda fact: fact["tpu_family"] in _WANTS_HUGEPAGES and "[always]" not in fact["hugepages"]
    ):
        line = "echo always | sudo tee /sys/kernel/mm/transparent_hugepage/enabled"
        message = "transparent huge pages are off, so the TPU starts slowly."
        yield Finding("tpu", "warning", workers, message, f"Turn them on: {exec_line(pod, workers, line)}")


def holder_findings(pod: str, facts: Mapping[int, TpuFacts]) -> Iterator[Finding]:
    """Yield a problem for each process that holds a TPU and belongs to no live run."""
    for index, fact in facts.items():
        for holder in (holder for holder in fact["holders"] if not holder["run"]):
            by_root = exec_line(pod, [index], f"sudo kill {holder['pid']}")
            message = f"{describe_holder(holder)} holds {holder['path']}."
            fix = f"End it: {_fix_command(pod) if holder['is_endable'] else by_root}"
            yield Finding("tpu", "problem", [index], message, fix)


def stale_lock_findings(pod: str, facts: Mapping[int, TpuFacts]) -> Iterator[Finding]:
    def stale(fact: TpuFacts) -> tuple[str, bool] | None:
        lock = fact["lock"]
        return (lock["path"], lock["is_ours"]) if lock and not fact["holders"] else None

    for (path, is_ours), workers in grouped(facts, stale):
        message = f"{path} is stale: no process holds it{'' if is_ours else ', and another user owns it'}."
        fix = f"Remove it: {_fix_command(pod) if is_ours else exec_line(pod, workers, f'sudo rm {path}')}"
        yield Finding("tpu", "problem", workers, message, fix)


def locked_memory_findings(pod: str, facts: Mapping[int, TpuFacts]) -> Iterator[Finding]:
    def low_limit(fact: TpuFacts) -> str | None:
        limit = fact["max_locked_bytes"]
        if fact["tpu_chips"] and limit is not None and limit < _MIN_LOCKED_BYTES:
            return f"{limit >> 10:,} KiB"
        return None

    for limit, workers in grouped(facts, low_limit):
        line = 'echo "$USER - memlock unlimited" | sudo tee /etc/security/limits.d/tpu.conf'
        message = (
            f"a process may lock only {limit} of memory (`ulimit -l`), "
            'so libtpu may fail with "Couldn\'t mmap".'
        )
        fix = f"Raise it for new logins: {exec_line(pod, workers, line)}"
        yield Finding("tpu", "warning", workers, message, fix)


def describe_holder(holder: TpuHolder) -> str:
    return f"pid {holder['pid']} ({holder['command']}, of {holder['user']})"


def _fix_command(pod: str) -> str:
    return f"podctl doctor --pod {pod} --fix"
