"""What a `model.from` stands for, found without the trainer's libraries.

A pinned name is `OWNER/NAME@COMMIT`, a folder's absolute path or URL, or `run:` and a checkpoint's path.
For a stage, that path is the folder of the run before, whose last step is not known in advance.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from trainer.spec.errors import RequestError, WorkError
from trainer.spec.recipe.hf_config import CONFIG, is_scorer, model_keys
from trainer.spec.recipe.tasks import SCORER_TASKS
from trainer.spec.storage.store import Store, open_store

RUN_PREFIX = "run:"
MODEL_TOOLS = ("export", "generate", "eval")  # those of `trainer.tools` that load weights
TOKEN_HINT = "For a private or gated one, accept its terms on the Hub, and set HF_TOKEN where you run podctl."
_RECIPE_ITEM = "recipe/metadata"
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")
_HUB_SECONDS = 30
_MAX_CONFIG_BYTES = 4 << 20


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
    tokenizer, template = settings["tokenizer"], settings.get("chat_template")
    is_scorer, requirements = (
        settings["task"] in SCORER_TASKS,
        settings["requirements"] if model.get("layer") else (),
    )
    seed, kwargs = settings["train"]["seed"], settings.get("chat_template_kwargs", {})
    return Origin(RUN_PREFIX + checkpoint, model, tokenizer, template, is_scorer, requirements, seed, kwargs)


def _in_folder(place: str, finder: Finder) -> Origin:
    store = finder.open_store(place)
    try:
        if (content := store.read(CONFIG)) is not None:
            return _of_config(place, content, f"{place}/{CONFIG}")
        for inner in ("", *(f"{step}/" for step in reversed(store.steps()))):
            # In a bucket, a checkpoint has its name before it is complete.
            is_whole = "://" not in place or store.read(f"{inner}commit_success.txt") is not None
            if is_whole and (content := store.read(inner + _RECIPE_ITEM)) is not None:
                settings = _parse(content, f"{place}/{inner}{_RECIPE_ITEM}")["settings"]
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
    import requests

    name, _, revision = given.partition("@")
    hub, token = (
        os.environ.get("HF_ENDPOINT") or "https://huggingface.co",
        os.environ.get("HF_TOKEN", "").strip(),
    )
    headers = {"Authorization": f"Bearer {token}"} if token else {}

    def ask(method: str, at: str) -> Any:
        address = f"{hub.rstrip('/')}/{name}/resolve/{quote(at, safe='')}/{CONFIG}"
        try:
            answer = requests.request(method, address, headers=headers, timeout=_HUB_SECONDS)
        except (requests.RequestException, UnicodeError) as error:
            raise WorkError(
                f"Cannot reach the Hub for {name} ({type(error).__name__}).",
                hint="Check your network, or name a folder that holds the model.",
            ) from None
        if not answer.ok:
            raise _refusal(given, answer.status_code, answer.headers.get("X-Error-Code"), bool(token))
        return answer

    head = ask("HEAD", revision or "main")
    commits = (each.headers.get("X-Repo-Commit") for each in (*head.history, head))
    commit = next(filter(None, commits), revision or "main")
    return _of_config(f"{name}@{commit}", ask("GET", commit).content, f"{name}/{CONFIG}")


def _refusal(name: str, status: int, code: str | None, has_token: bool) -> Exception:
    if code == "GatedRepo":
        state = "HF_TOKEN does not give access to it" if has_token else "HF_TOKEN is not set"
        return RequestError(f"the model {name} is gated, and {state}.", hint=TOKEN_HINT)
    if code in ("EntryNotFound", "RevisionNotFound"):
        lack = f"has no {CONFIG}" if code == "EntryNotFound" else "names a revision that does not exist"
        return RequestError(f"{name} {lack}.", hint="Name a whole transformers model.")
    if status in (401, 403, 404):
        return RequestError(
            f"{name} is no folder here, and is not on the Hub, or is private.",
            hint=f"Check the name. {TOKEN_HINT}",
        )
    return WorkError(f"The Hub answered {status} for {name}.", hint="Try again later.")


def _of_config(name: str, content: bytes, place: str) -> Origin:
    config = _parse(content, place)
    return Origin(name, model_keys(config, place), tokenizer=name, is_scorer=is_scorer(config))


def _parse(content: bytes, place: str) -> dict[str, Any]:
    if len(content) > _MAX_CONFIG_BYTES:
        raise RequestError(f"{place} is larger than the limit of {_MAX_CONFIG_BYTES >> 20} MiB.")
    try:
        if isinstance(value := json.loads(content), dict):
            return value
        problem = ": it should be an object"
    except json.JSONDecodeError as error:
        problem = f":{error.lineno}: {error.msg}"
    except (ValueError, RecursionError):
        problem = ": it is not JSON, or is nested too deeply"
    raise RequestError(f"{place}{problem}.", hint="Restore that file.")
