"""What `bench` found."""

from rich.console import Group, RenderableType
from rich.table import Table

from podctl.deploy.tuning import Tuning, count_flags
from podctl.operations.bench import Bench
from podctl.remote.ranges import name_workers
from podctl.views.console import plain
from podctl.views.status import format_share


def bench_view(found: Bench, *, is_local: bool) -> RenderableType:
    title = (
        f"{found.pod}: {found.devices} x {found.device_kind}, in {found.precision}. Rates are one device's."
    )
    table = Table("worker", "kernels", "error", "matmul", "train step", "MFU", box=None, pad_edge=False)
    for worker in found.workers:
        errors = [float("inf") if error is None else error for error in worker.kernel_errors.values()]
        is_suspect = worker.worker in found.slow_workers or not worker.kernels_agree
        table.add_row(
            f"{worker.worker} !" if is_suspect else str(worker.worker),
            "agree" if worker.kernels_agree else "WRONG",
            f"{max(errors):.1e}",
            *(_rate(flops, "FLOP/s") for flops in (worker.matmul_flops, worker.step_flops)),
            format_share(worker.mfu),
        )
    together = _rate(found.step_flops, "FLOP/s") + (f", MFU {format_share(found.mfu)}" if found.mfu else "")
    lines = [f"{kind:22}{_rate(rate, 'B/s')}" for kind, rate in found.collective_bytes_per_second.items()]
    lines.append(f"{'train step, together':22}{together}")
    lines.append(f"{'kernel sizes':22}{found.kernel_sizes}")
    if found.slow_workers:
        lines.append(f"Slower than the others: {name_workers(found.slow_workers)}.")
        if is_local:
            lines.append("Local workers share this machine's cores, so that may be chance.")
    return Group(plain(title), "", table, "", *map(plain, lines))


def tuning_view(tuning: Tuning, *, is_local: bool) -> RenderableType:
    table = Table("of", "trial", "check", "error", "time", "", box=None, pad_edge=False)
    for trial in tuning.trials:
        cells = (
            trial.subject.replace("_", " "),
            trial.name,
            trial.outcome + (f": {trial.cause}" if trial.cause else ""),
            "" if trial.error is None else f"{trial.error:.1e}",
            "" if trial.seconds is None else f"{1000 * trial.seconds:.2f} ms",
            "kept" if trial.is_kept else "",
        )
        table.add_row(*map(plain, cells))
    lines = []
    if tuning.kernel_sizes:
        lines.append(
            f"New runs on {tuning.kind} will use the kernel sizes {tuning.kernel_sizes} and "
            f"{count_flags(tuning.flags)}. To undo that, delete the file."
        )
        if is_local:
            lines.append("Local workers share this machine's cores, so the fastest may be chance.")
    return Group("", table, "", *map(plain, lines))


def _rate(value: float, unit: str) -> str:
    scale, prefix = next((each for each in ((1e12, "T"), (1e9, "G")) if value >= each[0]), (1e6, "M"))
    return f"{value / scale:.1f} {prefix}{unit}"
