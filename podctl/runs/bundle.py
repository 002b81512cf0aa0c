"""What a run sends to its workers: the trainer, the lock, and small local files that the recipe names."""

import os
from pathlib import Path

from podctl import shipped
from podctl.remote.fleet import Fleet
from podctl.remote.ranges import name_workers
from podctl.remote.transfer import Bundle
from trainer.spec.errors import RequestError
from trainer.spec.files import format_of, match_files
from trainer.spec.keys import dotted
from trainer.spec.loader import ResolvedRecipe, is_local_tokenizer, is_url

STAGED_ROOT = "staged"
MAX_STAGED_BYTES = 256 << 20
MAX_STAGED_FILES = 10_000


def build_bundle(resolved: ResolvedRecipe, fleet: Fleet) -> Bundle:
    files = {f"trainer/{path.relative_to(shipped.TRAINER)}": path for path in shipped.TRAINER.rglob("*.py")}
    files |= {name: shipped.PROJECT / name for name in ("pyproject.toml", "uv.lock")}
    named = [*_data_files(resolved, fleet), *_tokenizer_files(resolved, fleet)]
    return Bundle.of(files | {f"{STAGED_ROOT}{path}": Path(path) for path in named})


def _data_files(resolved: ResolvedRecipe, fleet: Fleet) -> list[str]:
    """Small sources are sent. Any other must already be on every worker, at the same path."""
    staged = []
    for key, source in resolved.recipe.sources_by_key.items():
        if not source.files or is_url(source.files):
            continue
        place, matches = resolved.place_of(*key, "files"), match_files(source.files)
        try:
            for path in matches:
                format_of(path)
        except RequestError as error:
            raise place.error(error.message, error.hint) from None
        if (
            matches
            and len(matches) <= MAX_STAGED_FILES
            and sum(map(os.path.getsize, matches)) <= MAX_STAGED_BYTES
        ):
            staged += matches
        elif lacking := _workers_lacking(source.files, fleet):
            if matches:
                raise place.error(
                    f"{source.files} is not on {lacking}, and is past the limit of "
                    f"{MAX_STAGED_BYTES >> 20} MiB and {MAX_STAGED_FILES:,} files that launch sends.",
                    "Put it in a bucket, on the Hub, or on a disk that the workers share.",
                )
            raise place.error(
                f"{dotted(key)}: no file matches {source.files}, here or on {lacking}.",
                "A relative path starts at the recipe's folder or, with --set, at the current one.",
            )
    return staged


def _tokenizer_files(resolved: ResolvedRecipe, fleet: Fleet) -> list[str]:
    name = resolved.recipe.tokenizer
    if not is_local_tokenizer(name):
        return []
    main = Path(name, "tokenizer.json") if os.path.isdir(name) else Path(name)
    if main.is_file():
        return [str(path) for path in (main, main.with_name("tokenizer_config.json")) if path.is_file()]
    if lacking := _workers_lacking(name, fleet):
        raise resolved.place_of("tokenizer").error(
            f"tokenizer: there is no {name}, here or on {lacking}.", "Name a tokenizer.json or its folder."
        )
    return []


def _workers_lacking(pattern: str, fleet: Fleet) -> str | None:
    lacking = [
        index for index, found in fleet.call("has_match", pattern=pattern).require_all().items() if not found
    ]
    return name_workers(lacking) if lacking else None
