import functools
import os
from typing import Annotated, Any

import typer

from podctl.cli.models import MAX_TOKENS, Dtype, ModelName, OverPod, PodPlatform, Step
from podctl.cli.options import AsJson, CpuDevices, Project, Zone, optional_pod
from podctl.views import console
from trainer.spec.errors import RequestError

_DEFAULT_ROWS = 64
_MAX_INT32 = 2**31 - 1
_benchmark_option = functools.partial(typer.Option, rich_help_panel="Benchmarks")
_source_option = functools.partial(typer.Option, rich_help_panel="Perplexity on a SOURCE")


def evaluate(
    model: ModelName,
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[SOURCE]", help="Text to score: a path, glob or URL, hf:OWNER/NAME or tfds:FOLDER."
        ),
    ] = None,
    tasks: Annotated[
        list[str] | None,
        _benchmark_option(
            metavar="A,B", help="Run these tasks, groups or tags of lm-evaluation-harness. * is a wildcard."
        ),
    ] = None,
    include_path: Annotated[
        str | None,
        _benchmark_option(
            metavar="DIR", help="Also look for task files below this folder. Yours win over stock tasks."
        ),
    ] = None,
    num_fewshot: Annotated[
        int | None,
        _benchmark_option(
            min=0,
            max=_MAX_INT32,
            metavar="N",
            help="Put N solved examples before each question. Default: the task's number.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        _benchmark_option(
            min=1, max=_MAX_INT32, metavar="N", help="Score only the first N documents of each task."
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        _source_option(
            "--set", metavar="KEY=VALUE", help="Set a key of the source, such as text, split or where."
        ),
    ] = None,
    rows: Annotated[
        int | None,
        _source_option(min=0, metavar="N", help="Score at most N rows, or all with 0. Default: 64."),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Use the chat template. In a SOURCE, score only the answers.")
    ] = False,
    length: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=MAX_TOKENS,
            metavar="N",
            help="Read at most N tokens at once. Default: the model's length, which for a SOURCE is "
            "capped at 1,024 or at a run's training length.",
        ),
    ] = None,
    step: Step = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(help="Compute in this type. Default: float32 on a CPU, and bfloat16 on an accelerator."),
    ] = None,
    as_json: AsJson = False,
    pod: OverPod = None,
    platform: PodPlatform = None,
    cpu_devices: CpuDevices = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Score a model on benchmarks, or measure perplexity.

    Tasks are tokenized, cut and stopped as by the harness's hf back end. Generation supports until,
    max_gen_toks, do_sample, temperature and top_p. Samples differ from PyTorch's, and a bootstrap takes 1,000
    samples. podctl runs no downloaded or generated code, so it refuses tasks such as HumanEval. A relative
    path to a task's data is looked for in the current folder, then beside the task's file and upwards.

    In a SOURCE with splits, the test split is read, or else the validation split. Each document is put
    between the tokenizer's start and end tokens, as in training, and the end token is scored. A transformers
    loop that adds neither gets a different loss.

    Examples:
        podctl eval first --tasks hellaswag,gsm8k --pod my-v6e
        podctl eval HuggingFaceTB/SmolLM2-135M-Instruct notes.txt
    """
    from podctl.operations import models
    from podctl.runs.origins import models_named
    from podctl.runs.records.snapshot import scores_in
    from podctl.views.data import tally_warnings
    from podctl.views.progress import OperationDisplay
    from podctl.views.scores import perplexity_line, scores_table
    from trainer.spec.recipe.evaluation import task_names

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
    to_score = [models.NamedModel.find(name, step, must_generate=True) for name in models_named(model)]
    target = models.Target(optional_pod(pod, zone, project), platform, cpu_devices)
    options = {"include_path": include_path, "num_fewshot": num_fewshot, "limit": limit, "length": length}
    benchmarks = {"tasks": names, "chat": chat, **options} if names else None
    max_rows = _DEFAULT_ROWS if rows is None else rows or None
    scored = None if source is None else models.SourceToScore(source, overrides or (), length, chat, max_rows)
    for named in to_score:
        with OperationDisplay() as display:
            scores = models.evaluate(named, target, display, benchmarks, scored, dtype)
        if tally := scores.pop("tally", None):
            for line in tally_warnings(tally, scores["length"], is_scored=True):
                console.note(line)
        if as_json:
            console.print_json(scores if named.text == model else {"run": named.text, **scores})
            continue
        if named.text != model:
            console.say(f"=== {named.text} ===")
        if "results" in scores:
            console.show(scores_table(scores_in(scores)))
        if "perplexity" in scores:
            console.say(perplexity_line(scores))


def _refuse_unused(needed: str, is_given: bool, **options: Any) -> None:
    if not is_given and (unused := [name for name, value in options.items() if value is not None]):
        raise RequestError(
            f"--{unused[0].replace('_', '-')} has no effect without {needed}.",
            hint="See `podctl eval --help`.",
        )
