"""`data preview` and `data prepare`."""

from contextlib import closing
from typing import Annotated, Any

import typer

from podctl.cli.options import (
    AsJson,
    OnPod,
    Overrides,
    Project,
    RecipeName,
    Zone,
    optional_pod,
    output_folder,
)


def preview(
    recipe: RecipeName,
    overrides: Overrides = None,
    hosts: Annotated[int, typer.Option(min=1, metavar="N", help="Say which of N hosts has each row.")] = 1,
    steps: Annotated[int, typer.Option(min=1, metavar="K", help="Read this many steps.")] = 10,
    rows: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Show only the first rows. Default: 4; with --json, all."),
    ] = None,
    hardware: Annotated[
        str | None, typer.Option(metavar="NAME", help="Apply the recipe's sections for this. Default: none.")
    ] = None,
    as_json: AsJson = False,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Show the rows that a recipe trains on, its mix, what its filters pass, and its padding."""
    from podctl import shipped
    from podctl.cli import console
    from podctl.cli.tool_display import ToolDisplay
    from podctl.runs.hardware import sections_for
    from podctl.runs.origins import open_recipe
    from podctl.runs.tools import run_tool
    from podctl.views.data import row_view, summary_view

    draft = open_recipe(shipped.find_recipe(recipe), overrides or ())
    resolved = draft.resolve(sections_for(hardware) if hardware else ())
    if hardware and not resolved.hardware_sections:
        console.note(f"The recipe has no hardware section for {hardware}.")
    request = {
        "tool": "preview",
        "recipe": resolved.recipe.to_settings(),
        "hosts": hosts,
        "steps": steps,
        "most_rows": 4 if rows is None and not as_json else rows,
    }

    def show(message: dict[str, Any]) -> None:
        if as_json:
            console.print_json(message["row"])
        else:
            console.show(row_view(message["row"]))

    with closing(ToolDisplay()) as display:
        summary = run_tool(request, resolved, optional_pod(pod, zone, project), display, show)
    (console.err if as_json else console.out).print(summary_view(summary))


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
    jobs: Annotated[
        int | None, typer.Option(min=1, max=256, metavar="N", help="Processes. Default: one for each core.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For keep_probability and a transform.")] = 0,
    pod: OnPod = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Convert a source to sharded ArrayRecord, as text or tokens. Run it again to go on after a stop."""
    from podctl.cli import console
    from podctl.cli.tool_display import ToolDisplay
    from podctl.runs.sources import resolve_source
    from podctl.runs.tools import run_tool
    from podctl.views.data import prepared_lines

    resolved, target = (
        resolve_source(source, overrides or (), tokenizer=tokenizer or None),
        optional_pod(pod, zone, project),
    )
    out = output_folder(out, "OUT", target)
    request = {
        "tool": "prepare",
        "source": resolved.recipe.data.sources[0].model_dump(mode="json"),
        "out": out,
        "tokenizer": resolved.recipe.tokenizer if tokenizer else None,
        "seed": seed,
        "shard_bytes": shard_size << 20,
        "jobs": jobs,
    }
    try:
        with closing(ToolDisplay()) as display:
            summary = run_tool(
                request, resolved, target, display, lambda sent: display.advance(sent["progress"])
            )
    except KeyboardInterrupt:
        console.note("Stopped. The same command goes on from here.")
        raise
    for line in prepared_lines(summary, out):
        console.say(line)
