"""A model for `export`, `generate` and `eval`: on this process's first device, or sharded over a pod's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from trainer.checkpoint import Saved
from trainer.cluster import Cluster, Membership
from trainer.data.checks import check_vocabulary
from trainer.data.storage import Storage
from trainer.data.tokenizer import Tokenizer, load_tokenizer
from trainer.models.adapters import Weights
from trainer.models.decoder import PLAIN, SCORER
from trainer.models.template import Template
from trainer.sharding import build_mesh, count_slices
from trainer.spec.layout import inference_mesh_shape
from trainer.spec.origins import RUN_PREFIX
from trainer.spec.recipe import Recipe
from trainer.weights.loading import load_weights, open_checkpoint


@dataclass(frozen=True)
class Opened:
    model: Template
    tokenizer: Tokenizer
    storage: Storage
    cluster: Cluster
    saved: Saved | None  # if it is a run's

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        storage: Storage,
        cluster: Cluster | None = None,
        devices: Sequence[Any] = (),
        precision: str = "float32",
    ) -> "Opened":
        """`recipe.model.origin` names it."""
        origin, cluster = str(recipe.model.origin), cluster or Cluster(Membership())
        saved = open_checkpoint(origin, cluster)[1] if origin.startswith(RUN_PREFIX) else None
        revision = (
            saved.data.tokenizer_revision if saved and saved.recipe.tokenizer == recipe.tokenizer else None
        )
        tokenizer = load_tokenizer(recipe.tokenizer, storage, revision, recipe.chat_template)
        check_vocabulary(recipe.model, tokenizer)
        sizes, devices = recipe.model.for_inference(), devices or jax.devices()[:1]
        mesh = build_mesh(inference_mesh_shape(sizes, len(devices), count_slices(devices)), devices)
        parts = SCORER if recipe.task == "reward" else PLAIN
        model = Template(sizes, sizes.vocab_size or tokenizer.vocab_size, parts, precision, mesh)
        return cls(model, tokenizer, storage, cluster, saved)

    def load(self) -> Weights:
        return load_weights(self.model, self.storage, self.cluster)
