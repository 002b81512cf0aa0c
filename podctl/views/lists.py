"""Tables of runs, pods and workers."""

import time
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table

from podctl.pods.pod import Pod, Worker
from podctl.runs.record import Run
from podctl.runs.snapshot import Snapshot
from podctl.views.status import format_loss, state_text
from podctl.views.text import plain


def _table(*headers: str) -> Table:
    # Folded and not cut short: names and paths are for copying.
    return Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)


def runs_view(runs: Sequence[tuple[Run, Snapshot]]) -> RenderableType:
    table = _table("run", "pod", "state", "step", "loss", "started")
    for run, snapshot in runs:
        table.add_row(
            plain(run.name),
            plain(snapshot.pod),
            state_text(snapshot.state),
            f"{snapshot.step}/{snapshot.steps}",
            format_loss(snapshot.loss),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(run.attempts[0].started)),
        )
    return table


def pods_view(pods: Sequence[Pod]) -> RenderableType:
    table = _table("pod", "kind", "workers", "accelerator", "storage")
    for pod in pods:
        settings = pod.settings
        cells = (pod.name, settings.kind, str(pod.size), settings.accelerator or "-", settings.storage or "-")
        table.add_row(*map(plain, cells))
    return table


def pod_view(pod: Pod, workers: Sequence[Worker]) -> RenderableType:
    table = _table("worker", "login", "key", "proxy")
    for worker in workers:
        keys = ", ".join(map(str, worker.identity_files)) or "the SSH agent's"
        table.add_row(*map(plain, (str(worker.index), worker.endpoint, keys, worker.proxy_command or "-")))
    return Group(pods_view([pod]), "", table if workers else "Not running. It starts when it is needed.")
