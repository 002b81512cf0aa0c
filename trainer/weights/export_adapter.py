"""`podctl export --adapter` writes only a LoRA run's adapters, in a folder that peft loads onto the base."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from trainer.checkpoints.checkpoint import SavedRun
from trainer.checkpoints.integrity import digest
from trainer.data.sources.model_files import ModelFiles
from trainer.models.abstract_model import AbstractModel
from trainer.models.decoder import Variant
from trainer.models.layers import ADAPTER
from trainer.spec.errors import RequestError, first_few
from trainer.spec.families.family import Family
from trainer.spec.recipe.hf_config import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    TENSOR_PREFIX,
    family_of,
    model_keys,
)
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.model_folders import MAX_JSON_BYTES
from trainer.spec.recipe.origins import RUN_PREFIX, is_hub_name
from trainer.spec.recipe.post_training import Lora
from trainer.weights.export_shards import OnProgress, Shards
from trainer.weights.export_tokenizer import ExportedTokenizer, json_file
from trainer.weights.names import HEAD, Counterpart, Path, counterparts, shapes_of
from trainer.weights.opened import InferenceModel
from trainer.weights.streaming import open_stream


def export_adapter(
    opened: InferenceModel,
    out: str,
    dtype: str | None,
    base_text: str | None = None,
    on_progress: OnProgress = lambda done, total: None,
    generation_config: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`base_text` is the base's config, if the base is a folder on the user's machine."""
    saved, lora, base = _lora_run(opened)
    base_config, family = _checked_base(opened, base, base_text)
    is_multimodal = base_config["model_type"] == family.multimodal_type
    is_scorer = not opened.model.variant.generates
    parts = _parts(opened, saved, lora, family, is_multimodal=is_multimodal)
    shapes = shapes_of(parts)
    repository, _, revision = base.partition("@") if is_hub_name(base) else (base, "", "")
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if is_scorer else "CAUSAL_LM",
        "base_model_name_or_path": repository,
        "revision": revision or None,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({_target(name) for name in shapes if ".lora_" in name}),
        **({"exclude_modules": ".*vision_tower.*"} if is_multimodal else {}),
        "modules_to_save": ["score"] if is_scorer else None,
        "inference_mode": True,
    }
    stream, dtype = open_stream(opened), dtype or "float32"

    def read(names: Collection[str]) -> Iterator[np.ndarray]:
        for path, theirs in parts.items() if names else ():  # One file has them all.
            yield from map(theirs.exported, stream.read(path))

    plan = {"model": opened.model.settings.origin, "dtype": dtype, "shard_bytes": None}
    plan["digest"] = digest([stream.fingerprint, config, list(shapes)])
    small = ExportedTokenizer(opened).files(family, generation_config)
    small[ADAPTER_CONFIG] = json_file(config)
    summary = Shards(shapes, dtype, name=ADAPTER_WEIGHTS).write(out, plan, read, small, on_progress)
    return summary | {"architecture": f"PEFT adapter for {base}", "has_own_code": "auto_map" in base_config}


def _refusal(opened: InferenceModel, reason: str) -> RequestError:
    name = str(opened.model.settings.origin).removeprefix(RUN_PREFIX)
    return RequestError(
        f"Cannot export {name} as an adapter: {reason}.",
        hint="Leave out --adapter to export the whole model.",
    )


def _lora_run(opened: InferenceModel) -> tuple[SavedRun, Lora, str]:
    if not (saved := opened.saved):
        raise _refusal(opened, "it is not a run")
    if not (lora := saved.recipe.lora):
        raise _refusal(opened, "its recipe has no `lora`, so all of its weights were trained")
    if opened.model.settings.layer:
        raise _refusal(opened, "transformers cannot run its model.layer")
    if not (base := saved.recipe.model.origin):
        raise _refusal(opened, "its recipe has no model.from, so transformers has no base to load")
    if base.startswith(RUN_PREFIX):
        raise _refusal(opened, f"its model.from is {base}, and transformers cannot load a run")
    if saved.recipe.model.base:
        raise _refusal(opened, f"its model.from, {base}, is an adapter already, which peft would leave out")
    return saved, lora, base


def _checked_base(opened: InferenceModel, base: str, base_text: str | None) -> tuple[dict[str, Any], Family]:
    """Return the base's config and family. Raise unless the base plus the adapters gives this model."""
    text = base_text or ModelFiles(base, opened.storage).read_whole(CONFIG, MAX_JSON_BYTES)
    try:
        config = dict(json.loads(text or ""))
    except (ValueError, TypeError):
        raise _refusal(opened, f"the {CONFIG} of its model.from, {base}, is gone or damaged") from None
    ours, theirs = opened.model.settings, Model.model_validate(model_keys(config, f"{base}/{CONFIG}"))
    # Both libraries untie a head that differs from the embedding, whatever the config says.
    theirs = theirs.model_copy(update={"tied_embeddings": ours.tied_embeddings})
    if changed := ours.differences_from(theirs):
        raise _refusal(opened, f"it differs from its base, {base}, in {first_few(changed)}")
    family = family_of(config, base)
    if not (family.scorer_suffix or opened.model.variant.generates):
        raise _refusal(opened, f"transformers has no reward model of the type {family.model_type}")
    return config, family


def _parts(
    opened: InferenceModel, saved: SavedRun, lora: Lora, family: Family, *, is_multimodal: bool
) -> dict[Path, Counterpart]:
    """Return what peft calls each trained array. A value head is left out, as in a whole export."""
    model = opened.model
    trained = AbstractModel(model.settings, model.vocab_size, Variant.of(saved.recipe), "float32", model.mesh)
    paths, parts = flatten_dict(trained.abstract), dict[Path, Counterpart]()
    layers = TENSOR_PREFIX + ("model.language_model." if is_multimodal else "model.")
    for path, whole in counterparts(model, family, model.vocab_size).items():
        adapter = (*path[:-1], path[-1] + ADAPTER)
        if path == ("head",):
            parts[path] = whole._replace(names={(): TENSOR_PREFIX + HEAD})
        elif (*adapter, "a") in paths:
            outputs, inputs = whole.shape
            # A family's scaling and reordering act on a matrix's outputs, which are B's.
            factors = {"a": Counterpart(whole.stack, {}, (lora.rank, inputs), True)}
            factors["b"] = whole._replace(shape=(outputs, lora.rank))
            for factor, part in factors.items():
                ending = f"lora_{factor.upper()}.weight"
                names = {
                    place: layers + name.removeprefix("model.").removesuffix("weight") + ending
                    for place, name in whole.names.items()
                }
                parts[(*adapter, factor)] = part._replace(names=names)
    return parts


def _target(name: str) -> str:
    """Qualify a shared expert's modules, or peft would adapt the routed experts too."""
    parent, module = name.split(".")[-4:-2]
    return f"{parent}.{module}" if parent == "shared_expert" else module
