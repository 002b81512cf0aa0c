"""`podctl export` writes a folder that transformers loads, one tensor at a time."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.checkpoints.integrity import digest
from trainer.spec.families import FAMILIES
from trainer.spec.families.podctl import MODELING
from trainer.spec.recipe.hf_config import CONFIG, export_config
from trainer.spec.sources.files import WEIGHTS_INDEX
from trainer.weights.export_shards import OnProgress, Shards
from trainer.weights.export_tokenizer import ExportedTokenizer, json_file
from trainer.weights.names import counterparts, shapes_of, zero_tensors
from trainer.weights.opened import InferenceModel
from trainer.weights.streaming import open_stream


def export(
    opened: InferenceModel,
    out: str,
    dtype: str | None,
    shard_bytes: int,
    on_progress: OnProgress = lambda done, total: None,
    generation_config: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    model = opened.model
    dtype = dtype or (opened.saved.recipe.train.precision if opened.saved else "float32")
    tokenizer = ExportedTokenizer(opened)
    config = export_config(model.settings, tokenizer.rows, as_scorer=not model.variant.generates)
    family = FAMILIES[config["model_type"]]
    stream = open_stream(opened)
    matches, zeros = counterparts(model, family, config["vocab_size"]), zero_tensors(model.settings, family)
    shapes = shapes_of(matches) | zeros

    def read(names: Collection[str]) -> Iterator[np.ndarray]:
        # Each stacked array is read to its end or not at all, so that its checksum can be verified.
        for path, theirs in matches.items():
            if any(name in names for name in theirs.names.values()):
                for name, ours in zip(theirs.names.values(), stream.read(path), strict=True):
                    if name in names:
                        tensor = theirs.exported(ours)
                        lacking = theirs.shape[0] - len(tensor)  # the row of a new pad token
                        yield np.pad(tensor, ((0, lacking), (0, 0))) if lacking else tensor
        yield from (np.zeros(shape, np.float32) for name, shape in zeros.items() if name in names)

    shards = Shards(shapes, dtype, shard_bytes)
    plan = {"model": model.settings.origin, "dtype": dtype, "shard_bytes": shard_bytes}
    plan["digest"] = digest([stream.fingerprint, config, list(shapes)])
    small = tokenizer.files(family, generation_config)
    if len(shards.files) > 1:
        places = {name: file for file, names in shards.files.items() for name in names}
        index = {"metadata": {"total_size": shards.total_bytes}, "weight_map": places}
        small[WEIGHTS_INDEX] = json_file(index)
    if "auto_map" in config:
        small[f"{MODELING}.py"] = Path(__file__).with_name(f"{MODELING}.py").read_bytes()
    # The config is written last, so that a folder that has it is complete.
    small[CONFIG] = json_file(config | tokenizer.ids | {"torch_dtype": dtype, "dtype": dtype})
    kind = {"architecture": config["architectures"][0], "has_own_code": "auto_map" in config}
    return kind | shards.write(out, plan, read, small, on_progress)
