"""Give a published model's tensors as transformers sees them, however they were saved."""

import functools
import re
from collections.abc import Callable
from typing import Any

from trainer.data.sources.model_files import ModelFiles
from trainer.data.sources.storage import Storage
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import RequestError
from trainer.spec.recipe.hf_config import ADAPTER_CONFIG, CONFIG, family_of, model_keys, read_adapter_config
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.model_folders import MAX_JSON_BYTES, parse_json
from trainer.weights.names import EMBEDDING, UNEMBEDDING
from trainer.weights.peft_adapter import with_adapter
from trainer.weights.tensors import StoredTensor, list_adapter_tensors, list_tensors
from trainer.weights.virtual import Tensor

# A multimodal checkpoint holds a text model, under either of two names, beside one for images.
_VISION_PREFIX = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.")
# A model that was saved without its head has no prefix.
_DECODER_PREFIX = re.compile(r"^(model\.)*(?=(embed_tokens|layers|norm)\.)")
_FUSED = re.compile(r"(model\.layers\.\d+)\.\w+\.experts\.(gate_up|down)_proj")


class PublishedModel:
    """Lists the tensors, with experts unfused and any adapter merged. All processes must call it alike."""

    def __init__(
        self,
        settings: Model,
        storage: Storage,
        cluster: Cluster,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._settings, self._cluster, self._on_progress = settings, cluster, on_progress
        self._files_read: list[tuple[ModelFiles, str]] = []
        files = ModelFiles(str(settings.origin), storage)
        base = ModelFiles(settings.base, storage) if settings.base else files
        # The recipe's `family` applies only to an export, so the config decides how these files are read.
        base_config = self._json(base, CONFIG)
        self.family = family_of(*base_config)
        self.tensors = self._standard(self._stored(base, list_tensors), base.origin)
        # An adapter may have untied the embeddings in `settings`, so read the base's config.
        keys = model_keys(*base_config) if settings.base else dict(settings)
        table = self.tensors.get(EMBEDDING) or self.tensors.get(UNEMBEDDING)
        if keys["tied_embeddings"] and table:
            self.tensors = {EMBEDDING: table, UNEMBEDDING: table} | self.tensors
        if settings.base:
            self._files_read += [(base, CONFIG), (files, ADAPTER_CONFIG)]
            config = read_adapter_config(*self._json(files, ADAPTER_CONFIG))
            adapter = self._stored(files, list_adapter_tensors)
            self.tensors = with_adapter(self.tensors, adapter, config, self._standard_name, files.origin)

    @property
    def rows(self) -> int | None:
        """The number of rows in the embedding, or None if it is missing or is not a matrix."""
        table = self.tensors.get(EMBEDDING)
        return table.shape[0] if table and len(table.shape) == 2 else None

    def has_own_head(self) -> bool:
        """transformers unties a head that differs from the embedding anywhere, whatever the config says."""
        head, table = map(self.tensors.get, (UNEMBEDDING, EMBEDDING))
        return self._cluster.broadcast(lambda: bool(head and table and not head.equals(table)))

    def with_rows(self, rows: int) -> dict[str, Tensor]:
        """Return its tensors, with the embedding and the head grown to that many tokens."""
        tables = {name: self.tensors[name] for name in (EMBEDDING, UNEMBEDDING) if name in self.tensors}
        return self.tensors | {
            name: table.grown(rows)
            for name, table in tables.items()
            if len(table.shape) == 2 and 0 < table.shape[0] == self.rows and table.shape[0] < rows
        }

    def stamps(self) -> list[Any]:
        """Return a stamp for each file that was read, which changes when the file does."""
        return [files.stamp(name) for files, name in self._files_read]

    def _stored(
        self, files: ModelFiles, find: Callable[[ModelFiles], dict[str, StoredTensor]]
    ) -> dict[str, Tensor]:
        def read(stored: StoredTensor, first: int, end: int) -> Any:
            self._on_progress()
            return stored.rows(files, first, end)

        headers = self._cluster.broadcast(lambda: find(files))
        listed = {name: StoredTensor(*fields) for name, fields in headers.items()}
        self._files_read += [(files, name) for name in sorted({stored.file for stored in listed.values()})]
        return {
            name: Tensor(tuple(stored.shape), functools.partial(read, stored))
            for name, stored in listed.items()
        }

    def _json(self, files: ModelFiles, name: str) -> tuple[dict[str, Any], str]:
        """Return the file's content and its path."""

        def read() -> dict[str, Any]:
            if (content := files.read_whole(name, MAX_JSON_BYTES)) is None:
                raise RequestError(f"{files.origin} has no {name}.", hint="Every worker must find it there.")
            return parse_json(content, place)

        place = f"{files.origin}/{name}"
        return self._cluster.broadcast(read), place

    def _standard(self, stored: dict[str, Tensor], origin: str) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for key, tensor in stored.items():
            parts = self._unfused(name, tensor) if (name := self._standard_name(key)) else {}
            if duplicates := tensors.keys() & parts.keys():
                message = f"{origin} holds the tensor {min(duplicates)} twice."
                raise RequestError(message, hint="Save the model again.")
            tensors |= parts
        return tensors

    def _standard_name(self, name: str) -> str | None:
        """Return the name that the family uses, or None for a tensor that the text model does not need."""
        if _VISION_PREFIX.match(name) or name.endswith("rotary_emb.inv_freq"):
            return None
        return self.family.standard_name(_DECODER_PREFIX.sub("model.", _TEXT_PREFIX.sub(r"\1", name)))

    def _unfused(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """transformers 5 can save a layer's experts as one stack, with each one's gate above its `up`."""
        if not ((fused := _FUSED.fullmatch(name)) and len(tensor.shape) == 3):
            return {name: tensor}
        matrices, (experts, height, _) = fused[2].split("_"), tensor.shape
        if experts != self._settings.experts or height % len(matrices):
            return {name: tensor}  # It is refused later, with the other unexpected tensors.
        rows = height // len(matrices)
        patterns = self.family.layer_tensors(self._settings.model_dump())
        parts = {}
        for expert in range(experts):
            for place, matrix in enumerate(matrices):
                suffix = patterns[f"feed_forward.{matrix}"].format(expert)
                parts[f"{fused[1]}.{suffix}"] = tensor.part(expert * height + place * rows, rows)
        return parts
