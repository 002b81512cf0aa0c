"""A recipe on a given pod: the sizes that every estimate starts from."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from trainer.spec.accelerators import Accelerator, parse_accelerator
from trainer.spec.parallelism.mesh import ROW_AXES, WEIGHT_AXES, Shape, mesh_shape, padded_vocabulary, size_of
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.step import StepSpec
from trainer.spec.tasks import FROZEN_MODELS, FrozenModel, frozen_model_keys

# A recipe's other keys change neither the step's memory nor its work.
_SHAPING_KEYS: dict[str, Any] = {
    "task": True,
    "model": True,
    "lora": True,
    "rl": {"reward_function", "max_new_tokens", "group_size", "updates"},
    "data": {"sequence_length", "max_segments"},
    "train": {"batch_size", "given_accumulation", "precision", "z_loss", "skip_spikes", "loss", "options"},
    "optimizer": {"name", "clip_norm", "factory", "options"},
}


class ParameterCounts(NamedTuple):
    """Numbers of parameters. All but `table` are per layer."""

    attention: int
    feed_forward: int  # the dense block, or the shared experts
    experts: int
    router: int
    norms: int  # norm scales and biases
    table: int  # the embedding table, which is as large as the unembedding
    extra: int = 0  # the sharded weights that the user's own layer has beyond the built-in layer's

    @property
    def dense(self) -> int:
        return self.attention + self.feed_forward + self.extra

    @property
    def sharded(self) -> int:
        return self.dense + self.experts + self.router


class OwnSizes(NamedTuple):
    """The traced sizes of the user's own code. They are ratios, so they hold for other model sizes too."""

    sharded_weights: float = 1  # in the user's layer, relative to the built-in layer
    replicated_weights: float = 1
    moments: float = 0  # the sharded state of `optimizer.factory`, relative to the trained weights
    replicated_state: float = 0  # its replicated state, relative to the same weights

    @classmethod
    def from_layer(cls, built_in: ParameterCounts, sharded: int, replicated: int) -> "OwnSizes":
        return cls(sharded / built_in.sharded, replicated / built_in.norms)


@dataclass(frozen=True)
class ModelSize:
    model: Model
    vocab_size: int
    has_unembedding: bool
    own_sizes: OwnSizes = field(default_factory=OwnSizes)

    @functools.cached_property
    def weights(self) -> ParameterCounts:
        model = self.model
        expert = 3 * model.dim * model.ffn_dim
        biased_heads = model.heads + 2 * model.kv_heads if model.qkv_bias else 0
        normed_heads = 0
        if model.qk_norm:
            normed_heads = model.heads + model.kv_heads if model.reordered_norms else 2
        built_in = ParameterCounts(
            attention=2 * model.dim * (model.heads + model.kv_heads) * model.head_dim,
            feed_forward=expert * (model.shared_experts if model.experts else 1),
            experts=expert * (model.experts or 0),
            router=model.dim * (model.experts or 0),
            norms=model.dim * self.stream_norms + model.head_dim * (normed_heads + biased_heads),
            table=model.dim * padded_vocabulary(self.vocab_size),
        )
        return built_in._replace(
            norms=round(built_in.norms * self.own_sizes.replicated_weights),
            extra=round(built_in.sharded * (self.own_sizes.sharded_weights - 1)),
        )

    @property
    def stream_norms(self) -> int:
        """The number of norms in a layer that are as wide as the residual stream."""
        before = 1 if self.model.parallel_block else 2
        return (0 if self.model.reordered_norms else before) + (2 if self.model.has_post_norms else 0)

    @property
    def tables(self) -> int:
        return 2 if self.has_unembedding and not self.model.tied_embeddings else 1

    @property
    def parameters(self) -> int:
        layer = self.weights.sharded + self.weights.norms
        return self.model.layers * layer + self.tables * self.weights.table + self.model.dim


@dataclass(frozen=True)
class StepWork:
    """The sizes of a train step that do not depend on the hardware."""

    recipe: StepSpec
    vocab_size: int
    own_sizes: OwnSizes = field(default=OwnSizes(), kw_only=True)

    @functools.cached_property
    def size(self) -> ModelSize:
        return ModelSize(self.recipe.model, self.vocab_size, self.recipe.traits.generates, self.own_sizes)

    @property
    def frozen_sizes(self) -> dict[str, ModelSize]:
        def sized(frozen: FrozenModel, model: Model) -> ModelSize:
            vocab_size = model.vocab_size or self.vocab_size
            return ModelSize(model, vocab_size, not frozen.is_scorer) if frozen.key else self.size

        return {name: sized(FROZEN_MODELS[name], model) for name, model in self.recipe.frozen_models.items()}

    @property
    def weights(self) -> ParameterCounts:
        return self.size.weights

    @property
    def parameters(self) -> int:
        return self.size.parameters

    @property
    def active_parameters(self) -> int:
        """The number of parameters that one token uses, which leaves out the experts that it skips."""
        model = self.recipe.model
        idle = model.experts - model.experts_per_token if model.experts else 0
        return self.parameters - model.layers * idle * 3 * model.dim * model.ffn_dim

    @property
    def tokens(self) -> int:
        """The number of tokens in a step, including padding."""
        return self.recipe.train.batch_size * self.recipe.group_size * self.recipe.row_length

    def tokens_on(self, mesh: Shape) -> int:
        """Return the number of tokens that one device of this mesh has in one microbatch."""
        return self.tokens // (size_of(mesh, (*ROW_AXES, "context")) * self.recipe.train.accumulation)

    @property
    def item_bytes(self) -> int:
        return 2 if self.recipe.train.precision == "bfloat16" else 4

    @property
    def lora_per_layer(self) -> int:
        """The number of LoRA parameters in one layer."""
        return sum(self.lora_factors)

    @property
    def lora_factors(self) -> tuple[int, int]:
        """A layer's LoRA parameters in the factors that are as wide as the stream, and in the others."""
        model, lora = self.recipe.model, self.recipe.lora
        if not lora:
            return 0, 0
        hidden = self.weights.feed_forward // (3 * model.dim)
        widths = dict.fromkeys(("query", "output"), model.heads * model.head_dim)
        widths |= dict.fromkeys(("key", "value"), model.kv_heads * model.head_dim)
        adapted = [width for name in set(lora.targets) if (width := widths.get(name, hidden))]
        return lora.rank * model.dim * len(adapted), lora.rank * sum(adapted)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with these keys set, without validation. A key is `section.key` or `mesh`."""
        sections: dict[str, Any] = {}
        for path, value in changes.items():
            name, _, key = path.partition(".")
            section = sections.get(name, getattr(self.recipe, name))
            sections[name] = section.model_copy(update={key: value}) if key else value
        return replace(self, recipe=self.recipe.model_copy(update=sections))


@dataclass(frozen=True)
class Workload(StepWork):
    accelerator: Accelerator  # the type of one slice
    slices: int = 1

    @property
    def devices(self) -> int:
        return self.accelerator.devices * self.slices

    @functools.cached_property
    def mesh(self) -> Shape:
        """Raise `RequestError` if the recipe's mesh or batch does not fit the pod."""
        return mesh_shape(self.recipe, self.devices, self.slices)

    @property
    def weight_shards(self) -> int:
        """The number of shards of each weight, not counting the tensor axis."""
        return size_of(self.mesh, WEIGHT_AXES)

    @property
    def device_tokens(self) -> int:
        """The number of tokens that one device has in one microbatch."""
        return self.tokens_on(self.mesh)

    def to_json(self) -> dict[str, Any]:
        """Return exactly what the compiled step depends on, so that the result can be a cache key."""
        keys = dict(_SHAPING_KEYS)
        for section, key in frozen_model_keys():
            keys[section] = {*keys.get(section, ()), key}
        settings = self.recipe.model_dump(mode="json", include=keys)
        settings["mesh"] = self.mesh
        pod = {"accelerator": self.accelerator.name, "slices": self.slices}
        return {"recipe": settings, "vocab_size": self.vocab_size, **pod}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        recipe = StepSpec.model_validate(fields["recipe"])
        return cls(recipe, fields["vocab_size"], parse_accelerator(fields["accelerator"]), fields["slices"])
