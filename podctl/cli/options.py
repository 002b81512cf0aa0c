"""Arguments and options that several commands share, with their completion."""

import os
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from trainer.spec.errors import RequestError

if TYPE_CHECKING:
    from podctl.pods.pod import Pod
    from podctl.pods.reference import PodRef

DETACHED = 130


def _pods(incomplete: str) -> list[str]:
    from podctl.pods.settings import pod_names

    return [name for name in sorted({"local", *pod_names()}) if name.startswith(incomplete)]


def _runs(incomplete: str) -> list[str]:
    from podctl.runs.records.record import run_names

    return [name for name in run_names() if name.startswith(incomplete)]


def pod_option(help_text: str) -> typer.models.OptionInfo:
    return typer.Option("--pod", metavar="POD", help=help_text, autocompletion=_pods)


def run_argument(metavar: str, help_text: str) -> typer.models.ArgumentInfo:
    return typer.Argument(metavar=metavar, help=help_text, autocompletion=_runs)


PodOption = Annotated[
    str | None, pod_option("local, local:N or a name. Default: $PODCTL_POD, then the last.")
]
PodName = Annotated[str, typer.Argument(metavar="NAME", autocompletion=_pods)]
OptionalPodName = Annotated[
    str | None, typer.Argument(metavar="[NAME]", help="As --pod.", autocompletion=_pods)
]
Zone = Annotated[
    str | None, typer.Option("--zone", metavar="ZONE", help="Of a Cloud TPU. Default: wherever it is found.")
]
Project = Annotated[
    str | None, typer.Option("--project", metavar="ID", help="Of a Cloud TPU. Default: gcloud's.")
]
Workers = Annotated[str | None, typer.Option("--workers", metavar="0,2-3", help="Only these workers.")]
RunName = Annotated[
    str, typer.Argument(metavar="RUN", help="A name, or its checkpoint folder.", autocompletion=_runs)
]
RunNames = Annotated[list[str], run_argument("RUN...", "Names, those of sweeps, or checkpoint folders.")]
OptionalRun = Annotated[
    str | None,
    typer.Argument(
        metavar="[RUN]", help="A name, or its checkpoint folder. Default: the latest.", autocompletion=_runs
    ),
]
RunOption = Annotated[
    str | None,
    typer.Option("--run", metavar="RUN", help="Whose logs. Default: the pod's latest.", autocompletion=_runs),
]
RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A file, or a bundled recipe such as llama.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. VALUE is YAML.")
]
Stage = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of a recipe with stages. Default: the first.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def pod_ref(
    name: str | None, zone: str | None = None, project: str | None = None, *, may_guess: bool = True
) -> "PodRef":
    """From `--pod`, `--zone` and `--project`."""
    from podctl.notices import notify
    from podctl.pods.reference import PodRef
    from podctl.pods.registry import default_pod

    if name is None:
        name, origin = default_pod(may_guess=may_guess)
        notify(f"Using the pod {name}, {origin}.")
    return PodRef(name, zone, project)


def choose_pod(name: str | None, zone: str | None, project: str | None, *, may_guess: bool = True) -> "Pod":
    """It becomes the default."""
    from podctl.pods.registry import use_pod

    pod = use_pod(pod_ref(name, zone, project, may_guess=may_guess))
    pod.remember_as_last()
    return pod


def choose_workers(text: str | None, count: int) -> list[int]:
    from podctl.remote.ranges import parse_workers

    return list(range(count)) if text is None else parse_workers(text, count)


OnPod = Annotated[str | None, pod_option("Do it on this pod's first worker, and not on this machine.")]


def optional_pod(name: str | None, zone: str | None, project: str | None) -> "Pod | None":
    if not name:
        return None
    from podctl.pods.registry import use_pod

    return use_pod(pod_ref(name, zone, project))


def output_folder(text: str, argument: str, pod: "Pod | None") -> str:
    """For a command that writes here, or with `OnPod` there."""
    is_url = "://" in text
    if not text or (pod and not pod.is_local and not (is_url or os.path.isabs(text))):
        raise RequestError(
            f"{argument} cannot be '{text}'.", hint="Name a bucket's folder or, for a pod, an absolute path."
        )
    return text.rstrip("/") if is_url else os.path.abspath(os.path.expanduser(text))


class Platform(StrEnum):
    cpu = "cpu"
    gpu = "gpu"
    tpu = "tpu"


PlatformChoice = Annotated[Platform | None, typer.Option(help="Train on this, not on what the workers have.")]

CpuDevices = Annotated[
    int | None,
    typer.Option(min=1, max=64, metavar="N", help="JAX devices on each CPU worker, to rehearse a mesh."),
]
