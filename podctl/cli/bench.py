from typing import TYPE_CHECKING, Annotated

import typer

from podctl.cli.options import AsJson, CpuDevices, PlatformChoice, PodOption, Project, Zone, choose_pod
from podctl.views import console
from trainer.spec.errors import WorkError

if TYPE_CHECKING:
    from podctl.operations.bench import Bench
    from podctl.operations.tune import TuningResult


def bench(
    pod: PodOption = None,
    tune: Annotated[
        bool,
        typer.Option("--tune", help="Also find the fastest kernel sizes and XLA flags, for later launches."),
    ] = False,
    platform: PlatformChoice = None,
    cpu_devices: CpuDevices = None,
    timeout: Annotated[
        float, typer.Option(min=1, max=1e9, metavar="SECONDS", help="Give up on a process after this long.")
    ] = 900,
    as_json: AsJson = False,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Check a pod's kernels and speed, and find slow workers.

    The accelerators must be free. It times matrix products, collectives and the train step of a 240M Llama,
    each as the best of five, and exits with 1 if a kernel is wrong.

    --tune times each candidate size of the Pallas kernels, then the generation's default XLA flags, and then
    each further set of flags. It keeps the defaults unless they lose 2%, and another set if it saves 2%. The
    loss and gradient norm must stay within 2%. The result is a file under $PODCTL_HOME/tunings, with no
    secret or address in it. Delete that file to undo the tuning.

    A new run of a recipe uses the newest tuning for its kind of pod, JAX and libtpu. Your own
    LIBTPU_INIT_ARGS, XLA_FLAGS or PODCTL_KERNEL_SIZES replace a tuning's, so `--env LIBTPU_INIT_ARGS=` turns
    all flags off. Tunings stay on this machine, and do not reach eval, generate or your own programs. plan
    takes only their flags.

    Examples:
        podctl bench --pod my-v6e --tune
    """
    from podctl.operations import tune as tuning
    from podctl.operations.bench import reserve_pod, run_bench
    from podctl.views.progress import OperationDisplay

    target = choose_pod(pod, zone, project)
    with (
        OperationDisplay() as display,
        reserve_pod(target, platform, cpu_devices or 1, timeout, display) as reserved,
    ):
        result = tuning.tune(reserved, display) if tune else run_bench(reserved)
    if isinstance(result, tuning.TuningResult):
        _show_tuning(result, as_json=as_json, is_local=target.is_local)
    else:
        _show_bench(result, as_json=as_json, is_local=target.is_local)


def _show_tuning(tuned: "TuningResult", *, as_json: bool, is_local: bool) -> None:
    from podctl.views.bench import bench_view, tuning_view

    tuning, bench, failure = tuned
    if as_json:
        console.print_json({"file": str(tuning.path), **tuning.model_dump()})
    else:
        if bench:
            console.show(bench_view(bench, is_local=is_local))
        if tuning.trials:
            console.show(tuning_view(tuning, is_local=is_local))
    attach = f"To attach to a report, with no secret and no address: {tuning.path}"
    if failure:
        hint = "\n".join(filter(None, [failure.hint, f"Nothing was kept for launches. {attach}"]))
        raise WorkError(failure.message, hint=hint)
    console.note(attach)


def _show_bench(result: "Bench", *, as_json: bool, is_local: bool) -> None:
    from podctl.remote.ranges import name_workers
    from podctl.views.bench import bench_view

    if as_json:
        console.print_json(result.model_dump())
    else:
        console.show(bench_view(result, is_local=is_local))
    if wrong := [worker.worker for worker in result.workers if not worker.kernels_agree]:
        raise WorkError(
            f"A Pallas kernel differs from the reference implementation on {name_workers(wrong)}.",
            hint="Please report this, with the file that `podctl bench --tune` writes. If no size passes "
            "there, train with --set model.attention=reference --set model.grouped_matmul=reference.",
        )
