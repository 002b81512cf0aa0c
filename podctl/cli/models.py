"""`export`, `generate` and `eval`."""

import math
import secrets
import sys
from contextlib import closing
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from podctl.cli.options import AsJson, OnPod, Project, Zone, optional_pod, output_folder
from trainer.spec.errors import RequestError

if TYPE_CHECKING:
    from podctl.pods.pod import Pod
    from trainer.spec.loader import ResolvedRecipe

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a Hub id, or the folder of a run or of a model.")
]
Step = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Of a run. Default: its newest checkpoint.")
]
_NO_SOURCE = "builtin:python-docs"
_MOST_TOKENS = 1 << 17


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def export(
    model: ModelName,
    out: Annotated[str, typer.Argument(metavar="DIR", help="A new folder, on a disk or in gs://.")],
    step: Step = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: what the run trained in, or float32.")] = None,
    shard_size: Annotated[int, typer.Option(min=1, metavar="MIB", help="The most in one file.")] = 2048,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Write a model as safetensors, with its config, tokenizer and chat template. LoRA is merged."""
    from podctl.cli import console
    from podctl.runs.sources import resolve_source

    resolved = resolve_source(_NO_SOURCE, (), **_keys_of(model, step, task=None))
    out = output_folder(out, "DIR", target := optional_pod(pod, zone, project))
    made = _run(
        "export", resolved, target, out=out, dtype=dtype and dtype.value, shard_bytes=shard_size << 20
    )
    size = f"{made['bytes'] / 2**20:,.1f} MiB of {made['dtype']}"
    console.say(f"{out} holds {resolved.recipe.model.origin} as a {made['architecture']}: {size}.")


def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to go on from, or - to read it.")],
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer it as a user's turn, through the template.")
    ] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message. Implies --chat.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, max=_MOST_TOKENS, metavar="N", help="New ones.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, metavar="T", help="0 takes the likeliest token.")] = 0,
    top_p: Annotated[
        float, typer.Option(metavar="P", help="Sample from the likeliest that make up this share.")
    ] = 1,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**31 - 1, metavar="N", help="Default: a new one.")
    ] = None,
    step: Step = None,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Continue a prompt. Standard output is the new text alone."""
    from podctl.cli import console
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
    made = _run(
        "generate",
        resolve_source(_NO_SOURCE, (), **_keys_of(model, step, task="pretrain")),
        optional_pod(pod, zone, project),
        prompt=turns if chat or system is not None else text,
        seed=secrets.randbits(31) if seed is None else seed,
        rules={"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p},
    )
    print(printable(made["text"]) if console.out.is_terminal else made["text"], flush=True)
    if not made["has_stopped"] and console.err.is_terminal:
        console.note(f"It was cut off at --max-tokens {max_tokens}.")


def evaluate(
    model: ModelName,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A path, glob or URL; hf:OWNER/NAME; or tfds:FOLDER.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of the source, such as text, split or where."),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Read it as sft does, and score only the answers.")
    ] = False,
    length: Annotated[
        int, typer.Option(min=2, max=_MOST_TOKENS, metavar="N", help="Tokens in a row.")
    ] = 1024,
    rows: Annotated[int, typer.Option(min=0, metavar="N", help="The most to read; 0 for all.")] = 64,
    step: Step = None,
    as_json: AsJson = False,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Measure a model's perplexity on a source."""
    from podctl.cli import console
    from podctl.runs.sources import resolve_source
    from podctl.views.data import tally_warnings

    data = {"sequence_length": length, "lanes": 1, "epochs": 1, "shuffle": False}
    keys = _keys_of(model, step, task="sft" if chat else "pretrain")
    resolved = resolve_source(source, overrides or (), **keys, data=data, train={"batch_size": 1})
    found = _run("eval", resolved, optional_pod(pod, zone, project), most_rows=rows or None)
    for line in tally_warnings([found.pop("tally")]):
        console.note(line)
    if as_json:
        console.print_json(found)
        return
    extent = f"{'all' if found['is_whole'] else 'the first'} {found['tokens']:,}"
    console.say(f"Perplexity {found['perplexity']:,.3f} (loss {found['loss']:.4f}) on {extent} tokens.")


def _keys_of(model: str, step: int | None, task: str | None) -> dict[str, Any]:
    """Of a recipe that starts from the model. Without a `task`, a reward model will do."""
    from podctl.runs.origins import find_model
    from trainer.spec.inheriting import keys_from

    origin = find_model(model, step)
    if origin.is_scorer and task:
        raise RequestError(f"{model} is a reward model, which gives no tokens.", hint="It can be exported.")
    return {"task": "reward" if origin.is_scorer else task or "pretrain", **keys_from(origin)}


def _run(tool: str, resolved: "ResolvedRecipe", pod: "Pod | None", **arguments: Any) -> dict[str, Any]:
    from podctl.cli.tool_display import ToolDisplay
    from podctl.runs.tools import run_tool

    with closing(ToolDisplay()) as display:

        def show(message: dict[str, Any]) -> None:
            display.activity(0, "{tokens:,} tokens, loss {loss:.4f}".format(**message["progress"]))

        request = {"tool": tool, "recipe": resolved.recipe.to_settings(), **arguments}
        return run_tool(request, resolved, pod, display, show)
