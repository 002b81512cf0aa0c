"""`data preview`, `data check` and `data prepare`."""

from contextlib import closing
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
from trainer.spec.errors import WorkError

Hardware = Annotated[
    str | None, typer.Option(metavar="NAME", help="Apply the recipe's sections for this. Default: none.")
]
Jobs = Annotated[
    int | None, typer.Option(min=1, max=256, metavar="N", help="Processes. Default: one for each core.")
]


def preview(
    recipe: RecipeName,
    overrides: Overrides = None,
    hosts: Annotated[int, typer.Option(min=1, metavar="N", help="Say which of N hosts has each row.")] = 1,
    steps: Annotated[int, typer.Option(min=1, metavar="K", help="Read this many steps.")] = 10,
    rows: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Show only the first rows. Default: 4; with --json, all."),
    ] = None,
    hardware: Hardware = None,
    stage: Stage = None,
    as_json: AsJson = False,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Show the rows that a recipe trains on, its mix, what its filters pass, and its padding."""
    from podctl import shipped
    from podctl.runs.origins import open_recipe
    from podctl.tools import data
    from podctl.views import console
    from podctl.views.data import row_view, summary_view
    from podctl.views.tool_progress import ToolDisplay

    with closing(ToolDisplay()) as display:
        summary = data.preview(
            open_recipe(shipped.find_recipe(recipe), overrides or ()).at_stage(stage),
            hardware,
            optional_pod(pod, zone, project),
            display,
            console.print_json if as_json else lambda row: console.show(row_view(row)),
            hosts=hosts,
            steps=steps,
            max_rows=4 if rows is None and not as_json else rows,
        )
    (console.err if as_json else console.out).print(summary_view(summary))


def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    reads_all: Annotated[
        bool, typer.Option("--all", help="Read every record, not a sample of each file.")
    ] = False,
    hardware: Hardware = None,
    stage: Stage = None,
    jobs: Jobs = None,
    as_json: AsJson = False,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Count each source's tokens, epochs, duplicates and bad records. Exit 1 if a run would fail on them."""
    from podctl import shipped
    from podctl.runs.origins import open_recipe
    from podctl.tools import data
    from podctl.views import console
    from podctl.views.data_check import report_view
    from podctl.views.tool_progress import ToolDisplay

    with closing(ToolDisplay()) as display:
        report = data.check(
            open_recipe(shipped.find_recipe(recipe), overrides or ()).at_stage(stage),
            hardware,
            optional_pod(pod, zone, project),
            display,
            reads_all=reads_all,
            jobs=jobs,
        )
    if as_json:
        console.print_json(report)
    else:
        console.show(report_view(report))
    if report["problems"]:
        raise WorkError("\n".join(report["problems"]))


def prepare(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A path, glob or URL; hf:OWNER/NAME; or tfds:FOLDER.")
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new folder, on a disk or in gs://.")],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="Store this tokenizer's ids. Default: store the text.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="A key of the source, such as text, config or where."
        ),
    ] = None,
    shard_size: Annotated[
        int, typer.Option(min=1, metavar="MIB", help="The most in a shard, before compression.")
    ] = 256,
    jobs: Jobs = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For keep_probability and a transform.")] = 0,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Convert a source to sharded ArrayRecord, as text or tokens. Run it again to go on after a stop."""
    from podctl.tools import data
    from podctl.views import console
    from podctl.views.data import prepared_lines
    from podctl.views.tool_progress import ToolDisplay

    out = output_folder(out, "OUT", target := optional_pod(pod, zone, project))
    try:
        with closing(ToolDisplay()) as display:
            summary = data.prepare(
                source,
                overrides or (),
                out,
                target,
                display,
                tokenizer=tokenizer,
                seed=seed,
                shard_bytes=shard_size << 20,
                jobs=jobs,
            )
    except KeyboardInterrupt:
        console.note("Stopped. The same command goes on from here.")
        raise
    for line in prepared_lines(summary, out):
        console.say(line)
