"""`podctl export`: a folder that transformers loads, written one tensor at a time."""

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
from trainer.weights.names import counterparts, zero_tensors
from trainer.weights.opened import InferenceModel
from trainer.weights.streaming import WeightStream, open_stream


def export(
    opened: InferenceModel,
    out: str,
    dtype: str | None,
    shard_bytes: int,
    on_progress: OnProgress = lambda done, total: None,
    generation_config: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    model, dtype = opened.model, dtype or (opened.saved.recipe.train.precision if opened.saved else "float32")
    tokenizer = ExportedTokenizer(opened)
    config = export_config(model.settings, tokenizer.rows, as_scorer=not model.variant.generates)
    stream = open_stream(opened)
    tensors = _Tensors(opened, config, stream)
    shards = Shards(tensors.shapes, dtype, shard_bytes)
    plan = {"model": model.settings.origin, "dtype": dtype, "shard_bytes": shard_bytes}
    plan["digest"] = digest([stream.fingerprint, config, list(tensors.shapes)])

    small = tokenizer.files(FAMILIES[config["model_type"]], generation_config)
    if len(shards.files) > 1:
        places = {name: file for file, names in shards.files.items() for name in names}
        index = {"metadata": {"total_size": shards.total_bytes}, "weight_map": places}
        small[WEIGHTS_INDEX] = json_file(index)
    if "auto_map" in config:
        small[f"{MODELING}.py"] = Path(__file__).with_name(f"{MODELING}.py").read_bytes()
    # It comes last, so that a folder that has it is whole.
    small[CONFIG] = json_file(config | tokenizer.ids | {"torch_dtype": dtype, "dtype": dtype})
    kind = {"architecture": config["architectures"][0], "has_own_code": "auto_map" in config}
    return kind | shards.write(out, plan, tensors.read, small, on_progress)


class _Tensors:
    """These are the weights under transformers' names, with as many rows as the config has tokens."""

    def __init__(self, opened: InferenceModel, config: dict[str, Any], stream: WeightStream) -> None:
        family, self._stream = FAMILIES[config["model_type"]], stream
        self._counterparts = counterparts(opened.model, family, config["vocab_size"])
        self._zeros = zero_tensors(opened.model.settings, family)
        self.shapes = {
            name: each.shape for each in self._counterparts.values() for name in each.names.values()
        } | self._zeros

    def read(self, wanted: Collection[str]) -> Iterator[np.ndarray]:
        """An array of ours is read to its end or not at all, for its checksum."""
        for path, theirs in self._counterparts.items():
            if any(name in wanted for name in theirs.names.values()):
                for name, ours in zip(theirs.names.values(), self._stream.read(path), strict=True):
                    if name in wanted:
                        tensor = theirs.exported(ours)
                        lacking = theirs.shape[0] - len(tensor)  # the row of a new pad token
                        yield np.pad(tensor, ((0, lacking), (0, 0))) if lacking else tensor
        yield from (np.zeros(shape, np.float32) for name, shape in self._zeros.items() if name in wanted)
