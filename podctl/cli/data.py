from pathlib import Path
from typing import Annotated

import typer

from podctl.cli.options import (
    AsJson,
    OnPod,
    Overrides,
    Project,
    RecipeName,
    Stage,
    Zone,
    optional_pod,
    output_folder,
)
from podctl.views import console
from trainer.spec.errors import WorkError, counted

Hardware = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Apply the recipe's hardware sections for NAME, such as cpu. Default: none."
    ),
]
Jobs = Annotated[
    int | None, typer.Option(min=1, max=256, metavar="N", help="Use N processes. Default: one for each core.")
]


def preview(
    recipe: RecipeName,
    overrides: Overrides = None,
    hosts: Annotated[
        int, typer.Option(min=1, metavar="N", help="Say which of N hosts would get each row.")
    ] = 1,
    steps: Annotated[int, typer.Option(min=1, metavar="K", help="Read this many steps.")] = 10,
    rows: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Show only the first N rows. Default: 4, or all with --json."),
    ] = None,
    hardware: Hardware = None,
    stage: Stage = None,
    as_json: AsJson = False,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Show the rows that a recipe would train on.

    A row is one packed sequence of a batch. In post-training, the tokens that are trained on are marked. The
    command makes the same checks as a run, and needs no pod.

    A summary compares each source's weight with its real share of the tokens. It also says what share of the
    records passed each filter, and what share of the tokens is padding.

    Examples:
        podctl data preview my.yml
        podctl data preview sft --hardware cpu --rows 1
    """
    from podctl.deploy.operations import run_operation
    from podctl.operations.data import resolve_recipe
    from podctl.views.data import row_view, summary_view
    from podctl.views.progress import OperationDisplay
    from trainer.spec import operations

    resolved = resolve_recipe(recipe, overrides or (), stage, hardware)
    settings = resolved.recipe.to_settings()
    rows = 4 if rows is None and not as_json else rows
    request = operations.request(operations.preview, recipe=settings, hosts=hosts, steps=steps, max_rows=rows)

    def receive(message: operations.Message) -> None:
        if "lanes" in message:
            total = counted(resolved.recipe.lanes, "data stream")
            display.activity(0, f"read {message['lanes']:,} of {total}")
        elif as_json:
            console.print_json(message["row"])
        else:
            console.show(row_view(message["row"]))

    with OperationDisplay() as display:
        summary = run_operation(request, resolved.files, optional_pod(pod, zone, project), display, receive)
    (console.err() if as_json else console.out()).print(summary_view(summary))


def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    reads_all: Annotated[
        bool, typer.Option("--all", help="Read every record. This needs about 48 bytes of memory for each.")
    ] = False,
    hardware: Hardware = None,
    stage: Stage = None,
    jobs: Jobs = None,
    as_json: AsJson = False,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Count tokens, epochs, duplicates and bad records.

    It exits with 1 if what it found would end a run. By default it samples every file, 64 Mi characters for
    each source, and marks the scaled totals with ~. A sample finds far fewer than its share of duplicates,
    and of overlap with the held-out data.

    Examples:
        podctl data check my.yml --all
    """
    from podctl.deploy.operations import run_operation
    from podctl.operations.data import resolve_recipe
    from podctl.views.data import report_view
    from podctl.views.progress import OperationDisplay
    from trainer.spec import operations

    resolved = resolve_recipe(recipe, overrides or (), stage, hardware)
    settings = resolved.recipe.to_settings()
    request = operations.request(operations.check_data, recipe=settings, reads_all=reads_all, jobs=jobs)
    with OperationDisplay() as display:
        report = run_operation(request, resolved.files, optional_pod(pod, zone, project), display)
    if as_json:
        console.print_json(report)
    else:
        console.show(report_view(report))
    if report["problems"]:
        raise WorkError("\n".join(report["problems"]))


def prepare(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A path, glob or URL, hf:OWNER/NAME or tfds:FOLDER.")
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new folder, on a disk or in gs://.")],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="Store this tokenizer's ids. Default: store the text.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Set a key of the source, such as text, config or where."
        ),
    ] = None,
    shard_size: Annotated[
        int, typer.Option(min=1, metavar="MIB", help="Start a new shard after this much, before compression.")
    ] = 256,
    jobs: Jobs = None,
    seed: Annotated[
        int,
        typer.Option(min=0, metavar="N", help="Seed keep_probability and a transform, as train.seed does."),
    ] = 0,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Convert a source to ArrayRecord shards.

    Training never needs this. It pays for a large compressed file that hosts cannot divide, a harsh filter or
    a slow transform. Only the documents are kept, as text or token ids. Name OUT as a source's `files`
    afterwards.

    After an interruption or damage, the same command goes on from the last whole shard. It refuses if the
    source or an option that affects the result has changed, or while another one writes to OUT.

    Examples:
        podctl data prepare 'dump/*.jsonl.gz' ready --set text=body
    """
    from podctl.deploy.operations import run_operation
    from podctl.operations.data import resolve_source
    from podctl.views.data import prepared_lines
    from podctl.views.progress import OperationDisplay
    from trainer.spec import operations
    from trainer.spec.recipe.parts import NamedFiles
    from trainer.spec.recipe.paths import anchor_tokenizer

    target = optional_pod(pod, zone, project)
    out = output_folder(out, "OUT", target)
    resolved, places = resolve_source(source, overrides or ())
    tokenizer = anchor_tokenizer(tokenizer, Path.cwd()) if tokenizer else None
    named = NamedFiles(places, sources={(): resolved}, tokenizer=tokenizer or "bytes")
    request = operations.request(
        operations.prepare,
        source=resolved.model_dump(mode="json"),
        out=out,
        tokenizer=tokenizer,
        seed=seed,
        shard_bytes=shard_size << 20,
        jobs=jobs,
    )
    try:
        with OperationDisplay() as display:
            summary = run_operation(request, named, target, display)
    except KeyboardInterrupt:
        console.note("Stopped. The same command goes on from here.")
        raise
    for line in prepared_lines(summary, out):
        console.say(line)
