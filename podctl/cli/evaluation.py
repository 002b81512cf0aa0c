"""`eval`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from podctl.cli.launching import CpuDevices
from podctl.cli.models import (
    MOST_TOKENS,
    NO_SOURCE,
    Dtype,
    ModelName,
    OverPod,
    PodPlatform,
    Step,
    keys_of,
    run_model_tool,
)
from podctl.cli.options import AsJson, Project, Zone, optional_pod
from trainer.spec.errors import RequestError, UserError

if TYPE_CHECKING:
    from trainer.spec.origins import Origin

_SOURCE_LENGTH, _SOURCE_ROWS = 1024, 64
_MOST = 2**31 - 1


def evaluate(
    model: ModelName,
    source: Annotated[
        str | None,
        typer.Argument(metavar="[SOURCE]", help="A path, glob or URL; hf:OWNER/NAME; or tfds:FOLDER."),
    ] = None,
    tasks: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness, such as hellaswag,gsm8k."),
    ] = None,
    include_path: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder with tasks of your own.")
    ] = None,
    num_fewshot: Annotated[
        int | None, typer.Option(min=0, max=_MOST, metavar="N", help="Default: each task's own number.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, max=_MOST, metavar="N", help="The most documents of each task.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of the source, such as text, split or where."),
    ] = None,
    rows: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The most of a source to read (64); 0 for all.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Use the chat template. Of a source, score only the answers.")
    ] = False,
    length: Annotated[
        int | None,
        typer.Option(
            min=2, max=MOST_TOKENS, metavar="N", help="Tokens in a row: 1,024, or for tasks the model's most."
        ),
    ] = None,
    step: Step = None,
    dtype: Annotated[
        Dtype | None, typer.Option(help="Default: float32 on a CPU, and bfloat16 on an accelerator.")
    ] = None,
    as_json: AsJson = False,
    pod: OverPod = None,
    platform: PodPlatform = None,
    cpu_devices: CpuDevices = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Score a model on benchmark tasks, or measure its perplexity on a source."""
    from podctl.cli import console
    from podctl.runs.origins import find_model
    from podctl.runs.sources import resolve_source
    from podctl.views.data import tally_warnings
    from trainer.spec.evaluation import task_names

    names = task_names(",".join(tasks or ()))
    if source is None and not names:
        raise RequestError(
            "There is nothing to score the model on.", hint="Give --tasks hellaswag, or a SOURCE."
        )
    _refuse_unused("--tasks", bool(names), include_path=include_path, num_fewshot=num_fewshot, limit=limit)
    _refuse_unused("a SOURCE", source is not None, set=overrides or None, rows=rows)
    if include_path is not None and not os.path.isdir(os.path.expanduser(include_path)):
        raise RequestError(
            f"--include-path: {include_path} is not a folder.",
            hint="Name the folder of your tasks' .yaml files.",
        )
    origin = find_model(model, step)
    keys = keys_of(model, origin, task="sft" if chat and source is not None else "pretrain")
    if names:
        options = {"include_path": include_path, "num_fewshot": num_fewshot, "limit": limit}
        keys["eval"] = {"tasks": names, "chat": chat, "length": length, **options}
    data = {"sequence_length": length or _SOURCE_LENGTH, "lanes": 1, "epochs": 1, "shuffle": False}
    found = run_model_tool(
        "eval",
        resolve_source(
            NO_SOURCE if source is None else source,
            overrides or (),
            **keys,
            data=data,
            train={"batch_size": 1},
        ),
        optional_pod(pod, zone, project),
        platform,
        cpu_devices,
        dtype=dtype and dtype.value,
        has_source=source is not None,
        most_rows=_SOURCE_ROWS if rows is None else rows or None,
        working_folder=os.getcwd(),
    )
    for line in tally_warnings([found.pop("tally")]) if "tally" in found else ():
        console.note(line)
    if names:
        _keep(model, origin, found)
    if as_json:
        console.print_json(found)
    else:
        _show(found)


def _refuse_unused(needed: str, is_given: bool, **options: Any) -> None:
    if not is_given and (unused := [name for name, value in options.items() if value is not None]):
        raise RequestError(
            f"--{unused[0].replace('_', '-')} has no effect without {needed}.",
            hint="See `podctl eval --help`.",
        )


def _keep(model: str, origin: "Origin", found: dict[str, Any]) -> None:
    from podctl.cli import console
    from podctl.runs.kept_scores import keep_scores
    from podctl.runs.origins import run_of

    try:
        if scored := run_of(model, origin):
            keep_scores(*scored, found)
            console.note(f"These scores of step {scored[1]} are kept with the run {scored[0].key}.")
    except (UserError, OSError) as error:
        console.note(f"warning: These scores may not be kept with the run: {error}")


def _show(found: dict[str, Any]) -> None:
    from podctl.cli import console
    from podctl.runs.scores import scores_in
    from podctl.views.scores import scores_table

    if "results" in found:
        console.show(scores_table(scores_in(found)))
    if "perplexity" in found:
        extent = f"{'all' if found['is_whole'] else 'the first'} {found['tokens']:,}"
        bits = "" if found["bits_per_byte"] is None else f", {found['bits_per_byte']:.4f} bits per byte"
        console.say(
            f"Perplexity {found['perplexity']:,.3f} (loss {found['loss']:.4f}) on {extent} tokens{bits}."
        )
