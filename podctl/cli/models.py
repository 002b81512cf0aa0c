"""`export` and `generate`, and what `eval` shares with them."""

import math
import secrets
import sys
from contextlib import closing
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from podctl.cli.launching import CpuDevices, Platform
from podctl.cli.options import OnPod, Project, Zone, optional_pod, output_folder, pod_option
from trainer.spec.errors import RequestError

if TYPE_CHECKING:
    from podctl.pods.pod import Pod
    from trainer.spec.loader import ResolvedRecipe
    from trainer.spec.origins import Origin

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a Hub id, or the folder of a run or of a model.")
]
Step = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Of a run. Default: its newest checkpoint.")
]
OverPod = Annotated[str | None, pod_option("Shard the model over this pod. Default: this machine's CPU.")]
PodPlatform = Annotated[
    Platform | None,
    typer.Option(help="With --pod. Default: its accelerators, or its CPUs if those are busy."),
]
NO_SOURCE = "builtin:python-docs"
MOST_TOKENS = 1 << 17


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def export(
    model: ModelName,
    out: Annotated[
        str,
        typer.Argument(metavar="DIR", help="A new folder, on a disk or in gs://, or an unfinished export."),
    ],
    step: Step = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: what the run trained in, or float32.")] = None,
    shard_size: Annotated[int, typer.Option(min=1, metavar="MIB", help="The most in one file.")] = 2048,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Write a model as safetensors, with its config, tokenizer and chat template. LoRA is merged."""
    from podctl.cli import console
    from podctl.runs.origins import find_model
    from podctl.runs.sources import resolve_source

    resolved = resolve_source(NO_SOURCE, (), **keys_of(model, find_model(model, step), task=None))
    out = output_folder(out, "DIR", target := optional_pod(pod, zone, project))
    made = run_model_tool(
        "export", resolved, target, out=out, dtype=dtype and dtype.value, shard_bytes=shard_size << 20
    )
    if made["kept_bytes"]:
        console.note(f"An earlier try had written {made['kept_bytes'] / 2**20:,.1f} MiB, which were kept.")
    size = f"{made['bytes'] / 2**20:,.1f} MiB of {made['dtype']}"
    console.say(f"{out} holds {resolved.recipe.model.origin} as a {made['architecture']}: {size}.")
    if made["has_own_code"]:
        console.say("transformers has no such class of its own, so load it with trust_remote_code=True.")


def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to go on from, or - to read it.")],
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer it as a user's turn, through the template.")
    ] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message. Implies --chat.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, max=MOST_TOKENS, metavar="N", help="New ones.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, metavar="T", help="0 takes the likeliest token.")] = 0,
    top_p: Annotated[
        float, typer.Option(metavar="P", help="Sample from the likeliest that make up this share.")
    ] = 1,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**31 - 1, metavar="N", help="Default: a new one.")
    ] = None,
    step: Step = None,
    pod: OverPod = None,
    platform: PodPlatform = None,
    cpu_devices: CpuDevices = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Continue a prompt. Standard output is the new text alone."""
    from podctl.cli import console
    from podctl.runs.origins import find_model
    from podctl.runs.sources import resolve_source
    from podctl.views.text import printable

    if not 0 < top_p <= 1 or not math.isfinite(temperature):
        raise RequestError("--top-p should be above 0 and up to 1, and --temperature a finite number.")
    if top_p < 1 and not temperature:
        raise RequestError("--top-p has no effect on the likeliest token.", hint="Add --temperature 1")
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if prompt == "-" else prompt
        f"{text}{system}".encode()
    except UnicodeError:
        raise RequestError("The prompt is not UTF-8 text.") from None
    turns = [
        {"role": role, "content": said}
        for role, said in (("system", system), ("user", text))
        if said is not None
    ]
    made = run_model_tool(
        "generate",
        resolve_source(NO_SOURCE, (), **keys_of(model, find_model(model, step), task="pretrain")),
        optional_pod(pod, zone, project),
        platform,
        cpu_devices,
        dtype="float32",
        prompt=turns if chat or system is not None else text,
        seed=secrets.randbits(31) if seed is None else seed,
        rules={"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p},
    )
    print(printable(made["text"]) if console.out.is_terminal else made["text"], flush=True)
    if not made["has_stopped"] and console.err.is_terminal:
        console.note(f"It was cut off at --max-tokens {max_tokens}.")


def keys_of(model: str, origin: "Origin", task: str | None) -> dict[str, Any]:
    """Of a recipe that starts from the model. Without a `task`, a reward model will do."""
    from trainer.spec.inheriting import keys_from

    if origin.is_scorer and task:
        raise RequestError(f"{model} is a reward model, which gives no tokens.", hint="It can be exported.")
    return {"task": "reward" if origin.is_scorer else task or "pretrain", **keys_from(origin)}


def run_model_tool(
    tool: str,
    resolved: "ResolvedRecipe",
    pod: "Pod | None",
    platform: Platform | None = None,
    cpu_devices: int | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    from podctl.cli.tool_display import ToolDisplay
    from podctl.runs.pod_tools import run_sharded
    from podctl.runs.tools import run_tool

    if not pod and (platform or cpu_devices):
        raise RequestError(
            "--platform and --cpu-devices need a pod.", hint="For this machine, add --pod local:1"
        )
    with closing(ToolDisplay()) as display:

        def show(message: dict[str, Any]) -> None:
            if isinstance(progress := message["progress"], str):
                display.activity(0, progress)
            else:
                display.advance(progress)

        request = {"tool": tool, "recipe": resolved.recipe.to_settings(), **arguments}
        if pod and tool != "export":
            return run_sharded(
                request, resolved, pod, platform and platform.value, cpu_devices or 1, display, show
            )
        return run_tool(request, resolved, pod, display, show)
