"""`data preview`, `data check` and `data prepare`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from podctl.deploy.hardware import sections_for
from podctl.deploy.progress import ToolProgress
from podctl.deploy.tools import Message, run_tool
from podctl.notices import notify
from podctl.operations.sources import resolve_source
from podctl.pods.pod import Pod
from trainer.spec.errors import counted
from trainer.spec.recipe.loader import RecipeDraft, ResolvedRecipe
from trainer.spec.recipe.parts import NamedFiles
from trainer.spec.recipe.paths import anchor_tokenizer


def preview(
    draft: RecipeDraft,
    hardware: str | None,
    pod: Pod | None,
    progress: ToolProgress,
    show_row: Callable[[Message], None],
    *,
    hosts: int,
    steps: int,
    max_rows: int | None,
) -> Message:
    resolved = _resolve(draft, hardware)
    request = {
        "tool": "preview",
        "recipe": resolved.recipe.to_settings(),
        "hosts": hosts,
        "steps": steps,
        "max_rows": max_rows,
    }

    def receive(message: Message) -> None:
        if "row" in message:
            show_row(message["row"])
        else:
            progress.activity(
                0, f"read {message['lanes']:,} of {counted(resolved.recipe.lanes, 'data stream')}"
            )

    return run_tool(request, resolved.files, pod, progress, receive)


def check(
    draft: RecipeDraft,
    hardware: str | None,
    pod: Pod | None,
    progress: ToolProgress,
    *,
    reads_all: bool,
    jobs: int | None,
) -> Message:
    resolved = _resolve(draft, hardware)
    request = {"tool": "check", "recipe": resolved.recipe.to_settings(), "reads_all": reads_all, "jobs": jobs}
    return run_tool(
        request, resolved.files, pod, progress, lambda message: progress.advance(message["progress"])
    )


def prepare(
    text: str,
    overrides: Sequence[str],
    out: str,
    pod: Pod | None,
    progress: ToolProgress,
    *,
    tokenizer: str | None,
    seed: int,
    shard_bytes: int,
    jobs: int | None,
) -> Message:
    source, places = resolve_source(text, overrides)
    tokenizer = anchor_tokenizer(tokenizer, Path.cwd()) if tokenizer else None
    request = {
        "tool": "prepare",
        "source": source.model_dump(mode="json"),
        "out": out,
        "tokenizer": tokenizer,
        "seed": seed,
        "shard_bytes": shard_bytes,
        "jobs": jobs,
    }
    named = NamedFiles(places, sources={(): source}, tokenizer=tokenizer or "bytes")
    return run_tool(request, named, pod, progress, lambda message: progress.advance(message["progress"]))


def _resolve(draft: RecipeDraft, hardware: str | None) -> ResolvedRecipe:
    resolved = draft.resolve(sections_for(hardware) if hardware else ())
    if hardware and not resolved.hardware_sections:
        notify(f"The recipe has no hardware section for {hardware}.")
    for remark in resolved.remarks if resolved.overridden else ():
        notify(remark)
    if resolved.stage and not draft.stage:
        notify(f"This is the first stage, {resolved.stage}. --stage names another.")
    return resolved
