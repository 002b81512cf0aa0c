"""`data preview`, `data check` and `data prepare`."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from podctl.deploy.hardware import sections_for
from podctl.deploy.operations import run_operation
from podctl.deploy.progress import OperationProgress
from podctl.notices import notify
from podctl.pods.pod import Pod
from trainer.spec import operations
from trainer.spec.errors import counted
from trainer.spec.operations import Message, Report, request
from trainer.spec.recipe.data import Source
from trainer.spec.recipe.loader import RecipeDraft, ResolvedRecipe, read_source
from trainer.spec.recipe.parts import NamedFiles
from trainer.spec.recipe.paths import anchor_tokenizer
from trainer.spec.recipe.places import Places


def preview(
    resolved: ResolvedRecipe,
    pod: Pod | None,
    progress: OperationProgress,
    show_row: Callable[[Report], None],
    *,
    hosts: int,
    steps: int,
    max_rows: int | None,
) -> Report:
    def receive(message: Message) -> None:
        if "row" in message:
            show_row(message["row"])
        else:
            progress.activity(0, f"read {message['lanes']:,} of {counted(recipe.lanes, 'data stream')}")

    recipe = resolved.recipe
    asked = request(
        operations.preview, recipe=recipe.to_settings(), hosts=hosts, steps=steps, max_rows=max_rows
    )
    return run_operation(asked, resolved.files, pod, progress, receive)


def check(
    resolved: ResolvedRecipe,
    pod: Pod | None,
    progress: OperationProgress,
    *,
    reads_all: bool,
    jobs: int | None,
) -> Report:
    asked = request(
        operations.check_data, recipe=resolved.recipe.to_settings(), reads_all=reads_all, jobs=jobs
    )
    return run_operation(asked, resolved.files, pod, progress)


def prepare(
    text: str,
    overrides: Sequence[str],
    out: str,
    pod: Pod | None,
    progress: OperationProgress,
    *,
    tokenizer: str | None,
    seed: int,
    shard_bytes: int,
    jobs: int | None,
) -> Report:
    source, places = resolve_source(text, overrides)
    tokenizer = anchor_tokenizer(tokenizer, Path.cwd()) if tokenizer else None
    asked = request(
        operations.prepare,
        source=source.model_dump(mode="json"),
        out=out,
        tokenizer=tokenizer,
        seed=seed,
        shard_bytes=shard_bytes,
        jobs=jobs,
    )
    return run_operation(
        asked, NamedFiles(places, sources={(): source}, tokenizer=tokenizer or "bytes"), pod, progress
    )


def resolve_recipe(draft: RecipeDraft, hardware: str | None) -> ResolvedRecipe:
    resolved = draft.resolve(sections_for(hardware) if hardware else ())
    if hardware and not resolved.hardware_sections:
        notify(f"The recipe has no hardware section for {hardware}.")
    for remark in resolved.remarks if resolved.overridden else ():
        notify(remark)
    if resolved.stage and not draft.stage:
        notify(f"This is the first stage, {resolved.stage}. --stage names another.")
    return resolved


def resolve_source(text: str, overrides: Sequence[str]) -> tuple[Source, Places]:
    """Read the SOURCE of `data prepare` and `eval`, by the same rules as a source in a recipe."""
    return read_source(_source_of(text), "SOURCE", overrides)


def _source_of(text: str) -> dict[str, str]:
    if named := re.fullmatch(r"(?:hf://datasets/|hf:)([\w.-]+(?:/[\w.-]+)?)", text):
        return {"hf": named[1]}
    if named := re.fullmatch(r"(tfds|builtin):(.+)", text):
        return {named[1]: named[2]}
    is_like_hub_name = re.fullmatch(r"\w[\w-]*/[\w-]+", text) and not os.path.exists(text.partition("/")[0])
    return {"hf" if is_like_hub_name else "files": text}
