"""`bench`."""

from contextlib import closing
from typing import Annotated

import typer

from podctl.cli.options import AsJson, CpuDevices, PlatformChoice, PodOption, Project, Zone, choose_pod
from trainer.spec.errors import WorkError


def bench(
    pod: PodOption = None,
    platform: PlatformChoice = None,
    cpu_devices: CpuDevices = None,
    timeout: Annotated[
        float, typer.Option(min=1, max=1e9, metavar="SECONDS", help="Give up after this long.")
    ] = 900,
    as_json: AsJson = False,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Check the kernels on a pod, measure its speed, and find a slow worker."""
    from podctl.remote.ranges import name_workers
    from podctl.tools.bench import run_bench
    from podctl.views import console
    from podctl.views.bench import bench_view
    from podctl.views.tool_progress import ToolDisplay

    target = choose_pod(pod, zone, project)
    with closing(ToolDisplay()) as display:
        found = run_bench(target, platform and platform.value, cpu_devices or 1, timeout, display)
    if as_json:
        console.print_json(found.model_dump())
    else:
        console.show(bench_view(found, is_local=target.is_local))
    if wrong := [worker.worker for worker in found.workers if not worker.kernels_agree]:
        raise WorkError(
            f"A Pallas kernel differs from the reference implementation on {name_workers(wrong)}.",
            hint="Train with --set model.attention=reference --set model.grouped_matmul=reference, "
            "and please report this.",
        )
