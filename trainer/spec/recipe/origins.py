"""Resolve a `model.from` to its origin without the trainer's libraries, and inherit that origin's settings.

An origin's name is pinned: it is `OWNER/NAME@COMMIT`, a folder's absolute path or URL, or `run:` and a
checkpoint's path. For a stage, that path is the folder of the run before, whose last step is not yet known.
"""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.spec.errors import RequestError, WorkError
from trainer.spec.recipe.data import Rows
from trainer.spec.recipe.hf_config import (
    ADAPTER_CONFIG,
    CONFIG,
    AdapterConfig,
    generation_keys,
    is_scorer,
    model_keys,
    read_adapter_config,
)
from trainer.spec.recipe.model import Changes, Model
from trainer.spec.recipe.model_folders import HubFolder, ModelFolder, StoredFolder, parse_json, read_json
from trainer.spec.recipe.section import InvalidValue
from trainer.spec.sources.files import GENERATION_CONFIG, TOKENIZER_FILES, WEIGHTS, WEIGHTS_INDEX
from trainer.spec.storage.checkpoint_files import COMMIT_MARK, RECIPE_FILE
from trainer.spec.storage.store import Store, open_store
from trainer.spec.tasks import FROZEN_MODELS, SCORER_TASKS, TASKS, frozen_model_settings

RUN_PREFIX = "run:"
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")


@dataclass(frozen=True)
class Origin:
    name: str
    model: dict[str, Any]  # keys of the recipe's `model`
    tokenizer: str
    chat_template: str | None = None
    is_scorer: bool = False  # It gives a text a reward, and cannot write one.
    requirements: Sequence[str] = ()  # the packages that `model.layer` needs
    seed: int | None = None  # `train.seed`, if the origin is a run
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    generation_config: dict[str, Any] = field(default_factory=dict)


def _no_runs(name: str) -> tuple[str, dict[str, Any]]:
    raise RequestError(f"only podctl knows where the run '{name}' is.", hint="Name the run's folder.")


@dataclass(frozen=True)
class Finder:
    """The functions that find a run's newest checkpoint and settings, and that open a bucket."""

    find_run: Callable[[str], tuple[str, dict[str, Any]]] = _no_runs
    open_store: Callable[[str], Store] = open_store


def is_hub_name(pinned: str) -> bool:
    return not (pinned.startswith(("/", RUN_PREFIX)) or "://" in pinned)


# Such a function finds an adapter's base, given its place, its config and any model in the same folder.
_FindBase = Callable[[str, AdapterConfig, Origin | None], Origin]


@functools.cache
def find_origin(name: str, folder: Path, finder: Finder, base: str | None = None) -> Origin:
    """A relative path starts at `folder`. `base` is a pinned name, and replaces an adapter's own base."""

    def base_of(place: str, adapter: AdapterConfig, beside: Origin | None) -> Origin:
        if base:
            return find_base(base, folder, finder)
        return beside or _named_base(place, adapter, folder, finder)

    return _find(name, folder, finder, base_of)


def find_base(name: str, folder: Path, finder: Finder) -> Origin:
    """Find an adapter's base model. Any adapter in that model's folder is ignored."""
    refusal = RequestError(
        f"{name} is a run or an adapter, and a base must be a whole transformers model.",
        hint="`podctl export` makes one of either.",
    )

    def only_beside(place: str, adapter: AdapterConfig, beside: Origin | None) -> Origin:
        if not beside:
            raise refusal
        return beside

    if (origin := _find(name, folder, finder, only_beside)).name.startswith(RUN_PREFIX):
        raise refusal
    return origin


def _find(name: str, folder: Path, finder: Finder, base_of: _FindBase) -> Origin:
    is_run = name.startswith(RUN_PREFIX)
    name, step = name.removeprefix(RUN_PREFIX), ""
    if is_run and (match := re.fullmatch(r"(.+)@(\d+)", name)):
        name, step = match.groups()
    path = os.path.normpath(folder / os.path.expanduser(name))
    if is_run and "/" not in name:
        checkpoint, settings = finder.find_run(name)
        return origin_of_run(f"{checkpoint.rpartition('/')[0]}/{step}" if step else checkpoint, settings)
    if "://" in name and not name.startswith("gs://"):
        raise RequestError(f"{name} is not a Hub id, a folder or a gs:// folder.")
    if "://" in name or is_run or os.path.exists(path) or not _HUB_NAME.fullmatch(name):
        place = name.rstrip("/") if "://" in name else path
        return _in_folder(f"{place}/{step}" if step else place, finder, base_of)
    if origin := _published(HubFolder(name), base_of):
        return origin
    raise RequestError(
        f"{name} is no folder here, and is not on the Hub with a {CONFIG} or an {ADAPTER_CONFIG}.",
        hint="Name a transformers model or a PEFT adapter.",
    )


def origin_of_run(checkpoint: str, settings: dict[str, Any]) -> Origin:
    not_inherited = ("from", "base", "preset", "remat", "attention", "grouped_matmul", "exchange")
    model = {key: value for key, value in settings["model"].items() if key not in not_inherited}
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


def _in_folder(place: str, finder: Finder, base_of: _FindBase) -> Origin:
    store = finder.open_store(place)
    try:
        if origin := _published(StoredFolder(place, store), base_of):
            return origin
        for inner in ("", *(f"{step}/" for step in reversed(store.steps()))):
            # In a bucket, a checkpoint has its final name even while it is incomplete.
            is_whole = "://" not in place or store.read(inner + COMMIT_MARK) is not None
            if is_whole and (content := store.read(inner + RECIPE_FILE)) is not None:
                settings = parse_json(content, f"{place}/{inner}{RECIPE_FILE}")["settings"]
                return origin_of_run(f"{place}/{inner}".rstrip("/"), settings)
    except (KeyError, TypeError, AttributeError):
        raise WorkError(
            f"The newest checkpoint in {place} is damaged.", hint="Name an earlier step."
        ) from None
    except OSError as error:
        raise RequestError(f"cannot read {place}: {error.strerror}.") from None
    raise RequestError(
        f"{place} holds neither a {CONFIG} nor a checkpoint.",
        hint="Name a Hub id, the folder of a transformers model, a PEFT adapter or a run, or run:NAME.",
    )


def _published(folder: ModelFolder, base_of: _FindBase) -> Origin | None:
    config, settings = read_json(folder, CONFIG), read_json(folder, ADAPTER_CONFIG)
    if settings is None:
        return None if config is None else _whole_model(folder, config)
    adapter = read_adapter_config(settings, f"{folder.name}/{ADAPTER_CONFIG}")
    # Like transformers, ignore the weights beside an adapter on the Hub, since they may already be merged.
    is_beside = config and not is_hub_name(folder.name) and any(map(folder.has, (WEIGHTS, WEIGHTS_INDEX)))
    base = base_of(folder.name, adapter, _whole_model(folder, config) if config and is_beside else None)
    generation = read_json(folder, GENERATION_CONFIG)
    return Origin(
        folder.name,
        base.model | {"base": base.name},
        tokenizer=folder.name if any(map(folder.has, TOKENIZER_FILES)) else base.tokenizer,
        is_scorer=adapter.task_type == "SEQ_CLS" if adapter.task_type else base.is_scorer,
        generation_config=generation_keys(generation, {}) or base.generation_config,
    )


def _whole_model(folder: ModelFolder, config: dict[str, Any]) -> Origin:
    return Origin(
        folder.name,
        model_keys(config, f"{folder.name}/{CONFIG}"),
        tokenizer=folder.name,
        is_scorer=is_scorer(config),
        generation_config=generation_keys(read_json(folder, GENERATION_CONFIG), config),
    )


def _named_base(place: str, adapter: AdapterConfig, folder: Path, finder: Finder) -> Origin:
    """peft saves a path as it was typed, so a relative one is also looked for from the adapter upwards."""
    hint = f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}, or give model.base in a recipe."
    if not (name := adapter.base_model_name_or_path):
        raise RequestError(f"the adapter {place} names no base.", hint=hint)
    starts = (folder, *((Path(place), *Path(place).parents) if os.path.isabs(place) else ()))
    start = next((start for start in starts if os.path.isfile(start / name / CONFIG)), None)
    if not start and adapter.revision and _HUB_NAME.fullmatch(name):
        name = f"{name}@{adapter.revision}"
    try:
        return find_base(name, start or folder, finder)
    except RequestError as error:
        message = f"the base of the adapter {place} cannot be used: {error.message}"
        raise RequestError(message, hint=f"{hint} {error.hint or ''}".strip()) from None


# A model that has all these keys is already resolved. Add none, or earlier releases' models would not match.
_KEYS_OF_A_RESOLVED_MODEL = {
    *("dim", "layers", "heads", "kv_heads", "ffn_dim", "head_dim", "vocab_size", "qkv_bias", "qk_norm"),
    *("parallel_block", "tied_embeddings", "experts", "shared_experts"),
    *("rope_theta", "rope_scaling", "norm_epsilon", "sliding_window", "family"),
}

Find = Callable[[str, tuple[str, ...]], Origin]  # It takes the value of a `from` key, and that key's path.


def without_replaced_model(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    """Drop the preset and tokenizer of `base` if `override` sets `model.from` and `base` does not."""
    old, new = base.get("model"), override.get("model")
    if not (isinstance(old, dict) and isinstance(new, dict) and new.get("from") and not old.get("from")):
        return base
    return {**base, "model": {**old, "preset": None}, "tokenizer": None}


def inherit(settings: dict[str, Any], find: Find) -> dict[str, Any]:
    settings = dict(settings)
    if origin := _origin_of(settings.get("model"), ("model",), find):
        if origin.is_scorer and settings.get("task") not in SCORER_TASKS:
            raise InvalidValue(
                "model.from", "is a reward model, which cannot write text", "See rl.reward_model."
            )
        is_length_given = bool(settings["model"].get("max_length"))
        settings["model"] = _filled(settings["model"], origin, "model")
        if not is_length_given and (origin_length := origin.model.get("max_length")):
            settings["model"]["max_length"] = max(origin_length, _sequence_length(settings.get("data")))
        settings.setdefault("requirements", list(origin.requirements))
        if origin.seed is not None and isinstance(train := settings.get("train", {}), dict):
            settings["train"] = {"seed": _seed_after(origin.seed), **train}
        if isinstance(generation := settings.get("generation_config") or {}, dict):
            settings["generation_config"] = origin.generation_config | generation
        settings["tokenizer"] = settings.get("tokenizer") or origin.tokenizer
        if settings["tokenizer"] == origin.tokenizer:
            settings["chat_template"] = settings.get("chat_template") or origin.chat_template
            settings.setdefault("chat_template_kwargs", origin.chat_template_kwargs)
    _inherit_frozen_models(settings, find)
    if settings.get("tokenizer", "") is None:
        del settings["tokenizer"]
    return settings


def _inherit_frozen_models(settings: dict[str, Any], find: Find) -> None:
    """Fill in the frozen models that the task uses. Drop the others, so that their weights are not sought."""
    traits = TASKS.get(str(settings.get("task")))
    used = {FROZEN_MODELS[name].key: FROZEN_MODELS[name] for name in (traits.frozen if traits else ())}
    for (section, name), model in frozen_model_settings(settings).items():
        key, frozen = f"{section}.{name}", used.get((section, name))
        if not frozen:
            settings[section] = {**settings[section], name: None}
        elif origin := _origin_of(model, (section, name), find):
            if frozen.is_scorer and not origin.is_scorer:
                raise InvalidValue(f"{key}.from", "is no reward model", "Name a run whose task is reward.")
            if origin.is_scorer and not frozen.is_scorer:
                raise InvalidValue(f"{key}.from", "is a reward model, which cannot write text")
            settings[section] = {**settings[section], name: _filled(model, origin, key)}


def keys_from(origin: Origin) -> dict[str, Any]:
    """Return the settings that use the origin without any change."""
    return {
        "model": _filled({}, origin, "model"),
        "tokenizer": origin.tokenizer,
        "chat_template": origin.chat_template,
        "chat_template_kwargs": origin.chat_template_kwargs,
        "generation_config": origin.generation_config,
        "requirements": list(origin.requirements),
    }


def _sequence_length(data: Any) -> int:
    try:
        keys = {key: data[key] for key in data if key == "sequence_length"}
        return Rows.model_validate(keys).sequence_length
    except (ValueError, TypeError):
        return 0  # Validation reports the mistake later.


def _seed_after(seed: int) -> int:
    """Derive a new seed, so that a run does not begin with the same batches as the run it starts from.

    It is a hash, because `seed + 1` may well be the seed of an earlier run in the chain.
    """
    return int.from_bytes(hashlib.sha256(str(seed).encode()).digest()) % 10**9


def _origin_of(model: Any, key: tuple[str, ...], find: Find) -> Origin | None:
    if not isinstance(model, dict) or model.keys() >= _KEYS_OF_A_RESOLVED_MODEL:
        return None
    name = model.get("from")
    if not isinstance(name, str) or not name or "\0" in name:
        return None  # Validation reports any mistake later.
    try:
        return find(name, (*key, "from"))
    except RequestError as error:
        raise InvalidValue(".".join([*key, "from"]), error.message.rstrip("."), error.hint) from None


def _filled(model: dict[str, Any], origin: Origin, key: str) -> dict[str, Any]:
    if model.get("preset"):
        hint = f"Remove one of them, or pass --set {key}.preset=null"
        raise InvalidValue(f"{key}.preset", f"cannot go with {key}.from, which gives the sizes", hint)
    if model.get("base") and not origin.model.get("base"):
        hint = f"Remove it, or pass --set {key}.base=null"
        raise InvalidValue(
            f"{key}.base", f"needs a PEFT adapter in {key}.from, and {origin.name} is none", hint
        )
    defaults = {
        name: field.default for name, field in Model.fields_by_key().items() if not field.is_required()
    }
    inherited = defaults | origin.model
    fixed = Model.keys_that_change(Changes.SHAPES)
    for name in fixed:
        if model.get(name) not in (None, inherited.get(name)):
            message = f"is {model[name]}, and the weights of {origin.name} have {inherited.get(name)}"
            raise InvalidValue(f"{key}.{name}", message, "Remove this key.")
    free = {name: value for name, value in model.items() if name not in fixed}
    if "layer" in model and not model["layer"]:
        inherited |= {"options": {}, "layer_every": None}
    if isinstance(options := model.get("options"), dict):  # Mappings merge, as they do between files.
        free["options"] = inherited["options"] | options
    return inherited | free | {"from": origin.name, "base": inherited["base"]}
