"""Arguments and options that several commands share, with their completion."""

import os
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from podctl.notices import notify
from podctl.views import console
from trainer.spec.errors import RequestError

if TYPE_CHECKING:
    from podctl.pods.pod import Pod
    from podctl.pods.reference import PodRef

DETACHED = 130  # the exit status after Ctrl-C
# Several commands group their options under these headings in the help.
CLOUD, HARDWARE = "Google Cloud", "Hardware"


def _complete_pod(incomplete: str) -> list[str]:
    from podctl.pods.settings import pod_names

    return [name for name in sorted({"local", *pod_names()}) if name.startswith(incomplete)]


def _complete_run(incomplete: str) -> list[str]:
    from podctl.runs.records.record import run_names

    return [name for name in run_names() if name.startswith(incomplete)]


def pod_option(help_text: str) -> typer.models.OptionInfo:
    return typer.Option("--pod", metavar="POD", help=help_text, autocompletion=_complete_pod)


def run_argument(metavar: str, help_text: str) -> typer.models.ArgumentInfo:
    return typer.Argument(metavar=metavar, help=help_text, autocompletion=_complete_run)


PodOption = Annotated[
    str | None, pod_option("A pod's name, local or local:N. Default: $PODCTL_POD, or else the pod used last.")
]
PodName = Annotated[str, typer.Argument(metavar="NAME", help="The pod's name.", autocompletion=_complete_pod)]
OptionalPodName = Annotated[
    str | None, typer.Argument(metavar="[NAME]", help="The pod, as with --pod.", autocompletion=_complete_pod)
]
Zone = Annotated[
    str | None,
    typer.Option(
        "--zone", metavar="ZONE", help="The TPU's zone. Default: wherever it is found.", rich_help_panel=CLOUD
    ),
]
Project = Annotated[
    str | None,
    typer.Option(
        "--project", metavar="ID", help="The TPU's project. Default: gcloud's.", rich_help_panel=CLOUD
    ),
]
Workers = Annotated[str | None, typer.Option("--workers", metavar="0,2-3", help="Use only these workers.")]
RunName = Annotated[str, run_argument("RUN", "The name of a run or a sweep, or a run's folder.")]
RunNames = Annotated[list[str], run_argument("RUN...", "Names of runs or sweeps, or runs' folders.")]
OptionalRun = Annotated[
    str | None,
    run_argument("[RUN]", "The name of a run or a sweep, or a run's folder. Default: the latest run."),
]
RunOption = Annotated[
    str | None,
    typer.Option(
        "--run",
        metavar="RUN",
        help="Follow this run's logs. Default: the pod's latest.",
        autocompletion=_complete_run,
    ),
]
RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or a bundled recipe such as llama.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. VALUE is YAML. May be repeated."),
]
Stage = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this stage of the recipe. Default: the first.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
OnPod = Annotated[str | None, pod_option("Run on this pod's first worker. Default: this machine.")]
Platform = Literal["cpu", "gpu", "tpu"]
PlatformChoice = Annotated[
    Platform | None,
    typer.Option(
        help="Use this kind of device. Default: the workers' TPUs, or else GPUs, or else CPUs.",
        rich_help_panel=HARDWARE,
    ),
]
CpuDevices = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=64,
        metavar="N",
        help="Give each CPU worker N JAX devices, to try a larger mesh.",
        rich_help_panel=HARDWARE,
    ),
]


def pod_ref(
    name: str | None, zone: str | None = None, project: str | None = None, *, may_guess: bool = True
) -> "PodRef":
    from podctl.pods.reference import PodRef
    from podctl.pods.registry import default_pod

    if name is None:
        name, origin = default_pod(may_guess=may_guess)
        notify(f"Using the pod {name}, {origin}.")
    return PodRef(name, zone, project)


def choose_pod(name: str | None, zone: str | None, project: str | None, *, may_guess: bool = True) -> "Pod":
    """Open the pod, and remember it as the default for later commands."""
    from podctl.pods.registry import use_pod

    pod = use_pod(pod_ref(name, zone, project, may_guess=may_guess))
    pod.remember_as_last()
    return pod


def choose_workers(text: str | None, count: int) -> list[int]:
    from podctl.remote.ranges import parse_workers

    return list(range(count)) if text is None else parse_workers(text, count)


def optional_pod(name: str | None, zone: str | None, project: str | None) -> "Pod | None":
    if not name:
        return None
    from podctl.pods.registry import use_pod

    return use_pod(pod_ref(name, zone, project))


def output_folder(text: str, argument: str, pod: "Pod | None") -> str:
    """Check and normalize an output folder, which is on `pod` if there is one, and otherwise here."""
    is_url = "://" in text
    if not text or (pod and not pod.is_local and not (is_url or os.path.isabs(text))):
        raise RequestError(
            f"{argument} cannot be '{text}'.", hint="Name a bucket's folder or, for a pod, an absolute path."
        )
    return text.rstrip("/") if is_url else os.path.abspath(os.path.expanduser(text))


def confirm_deletion(subject: str, question: str, yes: bool) -> None:
    if yes:
        return
    if not console.is_interactive():
        raise RequestError(f"This would delete {subject}.", hint="Pass --yes to do so.")
    typer.confirm(question, abort=True)
