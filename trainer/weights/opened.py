"""A model on this process's own device, for `export`, `generate` and `eval`."""

from dataclasses import dataclass

import jax

from trainer.cluster import Cluster, Membership
from trainer.data.checks import check_vocabulary
from trainer.data.storage import Storage
from trainer.data.tokenizer import Tokenizer, load_tokenizer
from trainer.models.adapters import Weights
from trainer.models.decoder import PLAIN, SCORER
from trainer.models.template import Template
from trainer.sharding import build_mesh
from trainer.spec.origins import RUN_PREFIX
from trainer.spec.recipe import Recipe
from trainer.weights.loading import load_weights, open_checkpoint


@dataclass(frozen=True)
class Opened:
    model: Template
    tokenizer: Tokenizer
    storage: Storage
    precision: str | None  # that a run trained in

    @classmethod
    def of(cls, recipe: Recipe, storage: Storage) -> "Opened":
        """`recipe.model.origin` names it."""
        origin = str(recipe.model.origin)
        saved = open_checkpoint(origin, Cluster(Membership()))[1] if origin.startswith(RUN_PREFIX) else None
        revision = (
            saved.data.tokenizer_revision if saved and saved.recipe.tokenizer == recipe.tokenizer else None
        )
        tokenizer = load_tokenizer(recipe.tokenizer, storage, revision, recipe.chat_template)
        check_vocabulary(recipe.model, tokenizer)
        # An expert that drops tokens would make each depend on its neighbours in the batch.
        sizes = recipe.model.model_copy(update={"capacity_factor": None, "remat": "none"})
        parts, mesh = SCORER if recipe.task == "reward" else PLAIN, build_mesh({}, jax.devices()[:1])
        model = Template(sizes, sizes.vocab_size or tokenizer.vocab_size, parts, "float32", mesh)
        return cls(model, tokenizer, storage, saved.recipe.train.precision if saved else None)

    def load(self) -> Weights:
        return load_weights(self.model, self.storage, Cluster(Membership()))
