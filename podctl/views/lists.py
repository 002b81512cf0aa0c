"""Tables of runs, pods and workers."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from podctl.pods.pod import Pod
from podctl.pods.workers import Worker
from podctl.remote.doctor.findings import Finding
from podctl.remote.ranges import name_workers
from podctl.runs.records.snapshot import Snapshot
from podctl.views.console import plain
from podctl.views.status import format_bytes, format_loss, format_step, shown_state, state_text
from trainer.spec.accelerators import Accelerator
from trainer.spec.storage.checkpoint_files import FROZEN

if TYPE_CHECKING:
    from podctl.runs.housekeeping import Checkpoint, Removal
    from podctl.runs.supervisor.queue import QueueRow

_LEVEL_STYLES = {"ok": "green", "warning": "yellow", "problem": "red"}


def _table(*headers: str) -> Table:
    # Fold long cells and never truncate them, because users copy names and paths.
    return Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)


def runs_view(runs: Sequence[tuple[float, Snapshot]]) -> RenderableType:
    """`runs` pairs each snapshot with the time of the run's launch."""
    table = _table("run", "pod", "state", "step", "loss", "started")
    for started, snapshot in runs:
        table.add_row(
            plain(snapshot.run),
            plain(snapshot.pod),
            state_text(shown_state(snapshot)),
            format_step(snapshot.step, snapshot.steps),
            format_loss(snapshot.loss),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(started)),
        )
    return table


def queue_view(rows: "Sequence[QueueRow]") -> RenderableType:
    optional = ["after"] if any(row.after for row in rows) else []
    table = _table("position", "run", "state", "queued", *optional)
    for row in rows:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(row.queued)) if row.queued else "-"
        after = [plain(row.after)] if row.after else []
        table.add_row(str(row.position or "-"), plain(row.run), state_text(row.state), when, *after)
    return table


def checkpoints_view(checkpoints: "Sequence[Checkpoint]") -> RenderableType:
    is_any_needed = any(checkpoint.needed_by for checkpoint in checkpoints)
    table = _table("step", "size", "path", *(["needed by"] if is_any_needed else []))
    for checkpoint in checkpoints:
        holders = [plain(", ".join(checkpoint.needed_by))] if checkpoint.needed_by else []
        table.add_row(str(checkpoint.step), format_bytes(checkpoint.bytes), plain(checkpoint.path), *holders)
    shared = {last.path.rpartition("/")[0]: last.frozen_bytes for last in checkpoints if last.frozen_bytes}
    for folder, size in shared.items():
        table.add_row("all", format_bytes(size), plain(f"{folder}/{FROZEN}"))
    return table


def removals_view(removals: "Sequence[Removal]") -> RenderableType:
    table = _table("size", "what", "where")
    for removal in removals:
        table.add_row(format_bytes(removal.size), plain(removal.what), plain(removal.where))
    staying = (
        plain(f"In {removal.where}, podctl did not write {removal.others:,} of the files, and they stay.")
        for removal in removals
        if removal.others
    )
    return Group(table, *staying)


def recipes_view(texts: Mapping[str, str]) -> RenderableType:
    """Each file's first line says what it does."""
    table = _table("recipe", "what it does")
    for name, text in texts.items():
        table.add_row(plain(name), plain(text.partition("\n")[0].lstrip("# ")))
    return table


def pods_view(pods: Sequence[Mapping[str, Any]]) -> RenderableType:
    """List pods from their summaries. Zones and states are shown only if one of them is a Cloud TPU."""
    cloud = ["zone", "state"] if any("zone" in pod for pod in pods) else []
    table = _table("pod", "kind", "workers", "accelerator", *cloud, "storage")
    for pod in pods:
        slices = pod.get("slices", 1)
        accelerator = f"{slices} x {pod['accelerator']}" if slices > 1 else pod["accelerator"]
        cells = (pod["name"], pod["kind"], pod["size"], accelerator, *map(pod.get, cloud), pod["storage"])
        table.add_row(*(plain(str(cell or "-")) for cell in cells))
    causes = [plain(f"{pod['name']} is {pod['state']}. {pod['cause']}") for pod in pods if pod.get("cause")]
    return Group(table, *causes)


def pod_view(pod: Pod, workers: Sequence[Worker]) -> RenderableType:
    table = _table("worker", "login", "key", "proxy")
    for worker in workers:
        keys = ", ".join(map(str, worker.identity_files)) or "the SSH agent's"
        table.add_row(*map(plain, (str(worker.index), worker.endpoint, keys, worker.proxy_command or "-")))
    absent = "Not running. It starts when it is needed." if pod.is_local else "It has no workers now."
    return Group(pods_view([pod.summary()]), "", table if workers else absent)


def accelerators_view(accelerators: Sequence[Accelerator]) -> RenderableType:
    table = _table("name", "devices", "hosts", "topology", "GiB a device", "peak TFLOP/s", "runtime")
    for tpu in accelerators:
        cells = (tpu.name, tpu.devices, tpu.hosts, tpu.topology, tpu.family.hbm_gib_per_device)
        rest = (f"{tpu.peak_flops / 1e12:,.0f}", tpu.family.runtime_version)
        table.add_row(*(str(cell or "-") for cell in (*cells, *rest)))
    return table


def findings_view(findings: Sequence[Finding]) -> RenderableType:
    """Use lines in place of a table, so that a command in a fix can be copied whole."""
    lines = []
    for finding in findings:
        level = plain(f"{finding.level:8}", _LEVEL_STYLES[finding.level])
        lines.append(level + plain(f"{finding.check:9}{name_workers(finding.workers)}: {finding.message}"))
        if finding.fix:
            lines.append(plain(f"{'':17}{finding.fix}"))
    return Text("\n").join(lines)
