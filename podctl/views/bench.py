"""Tables of the results of `bench` and `bench --tune`."""

from rich.console import Group, RenderableType
from rich.table import Table

from podctl.deploy.tuning import Tuning, count_flags
from podctl.operations.bench import Bench
from podctl.remote.ranges import name_workers
from podctl.views.console import plain
from podctl.views.status import format_share


def bench_view(bench: Bench, *, is_local: bool) -> RenderableType:
    title = (
        f"{bench.pod}: {bench.devices} x {bench.device_kind}, in {bench.precision}. Rates are one device's."
    )
    table = Table("worker", "kernels", "error", "matmul", "train step", "MFU", box=None, pad_edge=False)
    for worker in bench.workers:
        errors = [float("inf") if error is None else error for error in worker.kernel_errors.values()]
        is_suspect = worker.worker in bench.slow_workers or not worker.kernels_agree
        table.add_row(
            f"{worker.worker} !" if is_suspect else str(worker.worker),
            "agree" if worker.kernels_agree else "WRONG",
            f"{max(errors):.1e}",
            *(_rate(flops, "FLOP/s") for flops in (worker.matmul_flops, worker.step_flops)),
            format_share(worker.mfu),
        )
    together = _rate(bench.step_flops, "FLOP/s") + (f", MFU {format_share(bench.mfu)}" if bench.mfu else "")
    lines = [f"{kind:22}{_rate(rate, 'B/s')}" for kind, rate in bench.collective_bytes_per_second.items()]
    lines.append(f"{'train step, together':22}{together}")
    lines.append(f"{'kernel sizes':22}{bench.kernel_sizes}")
    if bench.slow_workers:
        lines.append(f"Slower than the others: {name_workers(bench.slow_workers)}.")
        if is_local:
            lines.append("Local workers share this machine's cores, so that may be chance.")
    return Group(plain(title), "", table, "", *map(plain, lines))


def tuning_view(tuning: Tuning, *, is_local: bool) -> RenderableType:
    table = Table("of", "trial", "check", "error", "time", "", box=None, pad_edge=False)
    for candidate in tuning.trials:
        cells = (
            candidate.subject.replace("_", " "),
            candidate.name,
            candidate.outcome + (f": {candidate.cause}" if candidate.cause else ""),
            "" if candidate.error is None else f"{candidate.error:.1e}",
            "" if candidate.seconds is None else f"{1000 * candidate.seconds:.2f} ms",
            "kept" if candidate.is_kept else "",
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
    for scale, prefix in ((1e12, "T"), (1e9, "G")):
        if value >= scale:
            return f"{value / scale:.1f} {prefix}{unit}"
    return f"{value / 1e6:.1f} M{unit}"
