"""Open a model for `export`, `generate` and `eval`, on one device or sharded over a pod's devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from trainer.checkpoints.checkpoint import SavedRun
from trainer.checkpoints.own_code import digests_of, edits
from trainer.data.sources.conventions import DEFAULT_CONVENTIONS
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from trainer.models.abstract_model import AbstractModel
from trainer.models.adapters import Weights
from trainer.models.decodable import check_decodable
from trainer.models.decoder import PLAIN, SCORER
from trainer.runtime.cluster import Cluster, Membership
from trainer.sharding import build_mesh, count_slices
from trainer.spec.errors import RequestError
from trainer.spec.parallelism.mesh import inference_mesh_shape
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.recipe.parts import ModelSpec
from trainer.weights.loading import load_weights, open_checkpoint, settled_model
from trainer.weights.vocabulary import with_end_tokens


@dataclass(frozen=True)
class InferenceModel:
    model: AbstractModel
    tokenizer: Tokenizer
    storage: Storage
    cluster: Cluster
    saved: SavedRun | None  # the checkpoint, if the model comes from a run

    @classmethod
    def of(
        cls,
        spec: ModelSpec,
        storage: Storage,
        cluster: Cluster | None = None,
        devices: Sequence[Any] = (),
        precision: str = "float32",
    ) -> "InferenceModel":
        origin = str(spec.model.origin)
        cluster = cluster or Cluster(Membership())
        saved = open_checkpoint(origin, cluster)[1] if origin.startswith(RUN_PREFIX) else None
        if saved and spec.model.layer:
            for edit in edits(saved.code, digests_of({("model", "layer"): spec.model.layer}, storage)):
                hint = "Put it back as it was. The run's folder has a copy, in record/bundles."
                raise RequestError(edit, hint=hint)
        trained = saved.data if saved and saved.recipe.tokenizer == spec.tokenizer else None
        tokenizer = load_tokenizer(
            spec.tokenizer,
            storage,
            trained.tokenizer_revision if trained else None,
            spec.chat_template,
            spec.chat_template_kwargs,
            conventions=trained.conventions if trained else DEFAULT_CONVENTIONS,
        )
        named = saved.recipe.model if saved and trained else spec.model
        tokenizer = with_end_tokens(tokenizer, spec.tokenizer, named, spec.generation_config)
        if saved:
            settings = spec.model.settled_as(saved.recipe.model).for_inference()
        else:
            settings = settled_model(spec.model, tokenizer, storage, cluster).for_inference()
        devices = devices or jax.devices()[:1]
        mesh = build_mesh(inference_mesh_shape(settings, len(devices), count_slices(devices)), devices)
        variant = SCORER if spec.is_scorer else PLAIN
        vocab_size = settings.vocab_size or tokenizer.vocab_size
        model = AbstractModel(settings, vocab_size, variant, precision, mesh, storage).as_frozen()
        check_decodable(model)
        return cls(model, tokenizer, storage, cluster, saved)

    def load(self) -> Weights:
        return load_weights(self.model, self.storage, self.cluster)
