"""What a `model.from` stands for, found without the trainer's libraries.

A pinned name is `OWNER/NAME@COMMIT`, a folder's absolute path or URL, or `run:` and a checkpoint's path.
For a stage, that path is the folder of the run before, whose last step is not known in advance.
"""

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.spec.errors import RequestError, WorkError
from trainer.spec.recipe.generation_config import generation_keys
from trainer.spec.recipe.hf_config import CONFIG, is_scorer, model_keys
from trainer.spec.recipe.model_folders import TOKEN_HINT as TOKEN_HINT
from trainer.spec.recipe.model_folders import HubFolder, ModelFolder, StoredFolder, parse_json, read_json
from trainer.spec.recipe.tasks import SCORER_TASKS
from trainer.spec.sources.files import GENERATION_CONFIG
from trainer.spec.storage.store import Store, open_store

RUN_PREFIX = "run:"
MODEL_TOOLS = ("export", "generate", "eval")  # those of `trainer.tools` that load weights
_RECIPE_ITEM = "recipe/metadata"
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")


@dataclass(frozen=True)
class Origin:
    name: str  # pinned
    model: dict[str, Any]  # keys of the recipe's `model`
    tokenizer: str
    chat_template: str | None = None
    is_scorer: bool = False  # It gives a text a reward, and cannot write one.
    requirements: Sequence[str] = ()  # of its `layer`
    seed: int | None = None  # of a run
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    generation_config: dict[str, Any] = field(default_factory=dict)


def _no_runs(name: str) -> tuple[str, dict[str, Any]]:
    raise RequestError(f"only podctl knows where the run '{name}' is.", hint="Name the run's folder.")


@dataclass(frozen=True)
class Finder:
    """The control node has its own ways to a run's newest checkpoint and settings, and to a bucket."""

    find_run: Callable[[str], tuple[str, dict[str, Any]]] = _no_runs
    open_store: Callable[[str], Store] = open_store


def is_hub_name(pinned: str) -> bool:
    return not (pinned.startswith(("/", RUN_PREFIX)) or "://" in pinned)


@functools.cache
def find_origin(name: str, folder: Path, finder: Finder) -> Origin:
    """A relative path starts at `folder`."""
    given, is_run = name.removeprefix(RUN_PREFIX), name.startswith(RUN_PREFIX)
    given, step = (
        (match[1], match[2]) if is_run and (match := re.fullmatch(r"(.+)@(\d+)", given)) else (given, "")
    )
    path = os.path.normpath(folder / os.path.expanduser(given))
    if is_run and "/" not in given:
        checkpoint, settings = finder.find_run(given)
        return origin_of_run(f"{checkpoint.rpartition('/')[0]}/{step}" if step else checkpoint, settings)
    if "://" in given and not given.startswith("gs://"):
        raise RequestError(f"{given} is not a Hub id, a folder or a gs:// folder.")
    if "://" in given or is_run or os.path.exists(path) or not _HUB_NAME.fullmatch(given):
        place = given.rstrip("/") if "://" in given else path
        return _in_folder(f"{place}/{step}" if step else place, finder)
    return _on_hub(given)


def origin_of_run(checkpoint: str, settings: dict[str, Any]) -> Origin:
    model = {key: value for key, value in settings["model"].items() if key not in ("from", "preset")}
    for of_that_run in ("remat", "attention", "grouped_matmul"):
        model.pop(of_that_run, None)
    model["max_length"] = model.get("max_length") or settings["data"]["sequence_length"]
    return Origin(
        RUN_PREFIX + checkpoint,
        model,
        settings["tokenizer"],
        settings.get("chat_template"),
        is_scorer=settings["task"] in SCORER_TASKS,
        requirements=settings["requirements"] if model.get("layer") else (),
        seed=settings["train"]["seed"],
        chat_template_kwargs=settings.get("chat_template_kwargs", {}),
        generation_config=settings.get("generation_config", {}),
    )


def _in_folder(place: str, finder: Finder) -> Origin:
    store = finder.open_store(place)
    try:
        if origin := _published(StoredFolder(place, store)):
            return origin
        for inner in ("", *(f"{step}/" for step in reversed(store.steps()))):
            # In a bucket, a checkpoint has its name before it is complete.
            is_whole = "://" not in place or store.read(f"{inner}commit_success.txt") is not None
            if is_whole and (content := store.read(inner + _RECIPE_ITEM)) is not None:
                settings = parse_json(content, f"{place}/{inner}{_RECIPE_ITEM}")["settings"]
                return origin_of_run(f"{place}/{inner}".rstrip("/"), settings)
    except (KeyError, TypeError, AttributeError):
        raise WorkError(
            f"The newest checkpoint in {place} is damaged.", hint="Name an earlier step."
        ) from None
    except OSError as error:
        raise RequestError(f"cannot read {place}: {error.strerror}.") from None
    raise RequestError(
        f"{place} holds neither a {CONFIG} nor a checkpoint.",
        hint="Name a Hub id, the folder of a transformers model or of a run, or run:NAME.",
    )


def _on_hub(given: str) -> Origin:
    if origin := _published(HubFolder(given)):
        return origin
    raise RequestError(f"{given} has no {CONFIG}.", hint="Name a whole transformers model.")


def _published(folder: ModelFolder) -> Origin | None:
    if (config := read_json(folder, CONFIG)) is None:
        return None
    return Origin(
        folder.name,
        model_keys(config, f"{folder.name}/{CONFIG}"),
        tokenizer=folder.name,
        is_scorer=is_scorer(config),
        generation_config=generation_keys(read_json(folder, GENERATION_CONFIG), config),
    )
