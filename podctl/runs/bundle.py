"""What a run sends to its workers: the trainer, the lock, and small local files that the recipe names."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from podctl import shipped
from podctl.remote.fleet import Fleet
from podctl.remote.ranges import name_workers
from podctl.remote.transfer import Bundle
from trainer.spec.errors import RequestError
from trainer.spec.files import (
    PREPARED_MANIFEST,
    TOKENIZER_CONFIG,
    find_tokenizer,
    format_of,
    match_files,
    without_side_files,
)
from trainer.spec.keys import dotted
from trainer.spec.loader import ResolvedRecipe, is_local_tokenizer, is_url
from trainer.spec.user_code import code_files, split_function

STAGED_ROOT = "staged"
MAX_STAGED_BYTES = 256 << 20
MAX_STAGED_FILES = 10_000
_RELATIVE_PATH_HINT = "A relative path starts at the recipe's folder or, with --set, at the current one."


def build_bundle(resolved: ResolvedRecipe | None, fleet: Fleet) -> Bundle:
    files = {f"trainer/{path.relative_to(shipped.TRAINER)}": path for path in shipped.TRAINER.rglob("*.py")}
    files |= {name: shipped.PROJECT / name for name in ("pyproject.toml", "uv.lock")}
    if resolved is None:
        return Bundle.of(files)
    named = [*transform_files(resolved), *_data_files(resolved, fleet), *_tokenizer_files(resolved, fleet)]
    return Bundle.of(files | {f"{STAGED_ROOT}{path}": Path(path) for path in named})


def transform_files(resolved: ResolvedRecipe) -> list[str]:
    files = []
    for key, source in resolved.recipe.sources_by_key.items():
        if source.transform:
            main = Path(split_function(source.transform)[0])
            if not main.is_file():
                raise resolved.place_of(*key, "transform").error(
                    f"{dotted(key)}.transform: there is no file {main}.", _RELATIVE_PATH_HINT
                )
            files += code_files(main)
    return list(map(str, files))


def _data_files(resolved: ResolvedRecipe, fleet: Fleet) -> Iterator[str]:
    """Small sources are sent. Any other must already be on every worker, at the same path."""
    for key, source in resolved.recipe.sources_by_key.items():
        pattern = source.files or source.tfds
        if not pattern or is_url(pattern):
            continue
        pattern = source.files or glob.escape(pattern)
        place, matches = resolved.place_of(*key, "files" if source.files else "tfds"), match_files(pattern)
        try:
            for path in without_side_files(matches) if source.files else ():
                format_of(path)
        except RequestError as error:
            raise place.error(error.message, error.hint) from None
        if (
            matches
            and len(matches) <= MAX_STAGED_FILES
            and sum(map(os.path.getsize, matches)) <= MAX_STAGED_BYTES
        ):
            yield from matches
            folders = set(map(os.path.dirname, matches))
            yield from filter(os.path.isfile, (f"{folder}/{PREPARED_MANIFEST}" for folder in folders))
        elif lacking := _workers_lacking(pattern, fleet):
            if matches:
                raise place.error(
                    f"{source.label} is not on {lacking}, and is past the limit of "
                    f"{MAX_STAGED_BYTES >> 20} MiB and {MAX_STAGED_FILES:,} files that launch sends.",
                    "Put it in a bucket, on the Hub, or on a disk that the workers share.",
                )
            raise place.error(
                f"{dotted(key)}: no file matches {source.label}, here or on {lacking}.", _RELATIVE_PATH_HINT
            )


def _tokenizer_files(resolved: ResolvedRecipe, fleet: Fleet) -> list[str]:
    name = resolved.recipe.tokenizer
    if not is_local_tokenizer(name):
        return []
    if main := find_tokenizer(name):
        return [str(path) for path in (main, main.with_name(TOKENIZER_CONFIG)) if path.is_file()]
    if lacking := _workers_lacking(name, fleet):
        raise resolved.place_of("tokenizer").error(
            f"tokenizer: there is no {name}, here or on {lacking}.",
            "Name a tokenizer.json, a SentencePiece .model, or the folder of one.",
        )
    return []


def _workers_lacking(pattern: str, fleet: Fleet) -> str | None:
    lacking = [
        index for index, found in fleet.call("has_match", pattern=pattern).require_all().items() if not found
    ]
    return name_workers(lacking) if lacking else None
