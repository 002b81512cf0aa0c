"""Estimate a step's peak memory on one TPU device, without the compiler.

The terms are the buffers that are live at the peak of compiled steps. `benchmarks/plan.py` compares the sum
with the compiler's own figure: run it after any change to the model or the step.
"""

from typing import NamedTuple

from trainer.spec.estimates.workload import ModelSize, Workload
from trainer.spec.parallelism.experts import exchange_sizes, grouped_rows
from trainer.spec.parallelism.mesh import padded_vocabulary, vocabulary_chunk

_FLOAT32 = 4
_TILE_WIDTH = 128  # A TPU pads an array's last axis to this.


class Memory(NamedTuple):
    weights: int  # including frozen weights
    optimizer: int
    activations: int  # including gradients and every other temporary

    @property
    def state(self) -> int:
        """The bytes that neither remat nor accumulation can reduce."""
        return self.weights + self.optimizer

    @property
    def total(self) -> int:
        return sum(self)


def estimate_memory(work: Workload) -> Memory:
    recipe, model, counts = work.recipe, work.recipe.model, work.weights
    shards = work.weight_shards * work.mesh["tensor"]
    in_layers = model.layers * (counts.sharded / shards + counts.norms)
    weights = _weight_bytes(work.size, shards)
    # XLA casts all the layers' weights to bfloat16 once, before the first layer.
    cast = in_layers * work.item_bytes if work.item_bytes < _FLOAT32 else 0
    gradients = _FLOAT32 * in_layers if model.remat != "none" or not cast else cast
    trained = weights
    if recipe.lora:
        gradients = trained = _FLOAT32 * model.layers * work.lora_per_layer / work.weight_shards
    accumulated = trained if recipe.train.accumulation > 1 else 0
    frozen = weights if recipe.lora else 0
    for name in recipe.stored_frozen_models:
        frozen += _weight_bytes(work.frozen_sizes[name], shards)

    sizes = _ActivationBytes(work)
    kept = cast + model.layers * sizes.saved_per_layer()
    in_the_layers = kept + gradients + sizes.layer_temporaries()
    in_the_loss = kept + sizes.loss_temporaries()
    # The embedding's gradient is whole on each device before it is summed. Narrow shards are stored
    # transposed, which takes a copy of it.
    copies = 2 if model.dim // work.weight_shards % _TILE_WIDTH else 1
    at_the_end = weights + copies * _FLOAT32 * counts.table / work.mesh["tensor"] + sizes.stream
    in_the_update = max(0 if recipe.lora else at_the_end, _muon_bytes(work, trained))
    in_the_step = accumulated + max(in_the_layers, in_the_loss, in_the_update)
    in_sampling = cast + sizes.kv_cache() + sizes.layer_temporaries() if recipe.has_rollouts else 0
    replicated_state = _FLOAT32 * work.own_sizes.replicated_state * _trained_count(work)
    optimizer = _moments_per_weight(work) * trained + replicated_state
    return Memory(round(trained + frozen), round(optimizer), round(max(in_the_step, in_sampling)))


def _weight_bytes(size: ModelSize, shards: int) -> float:
    counts, layers = size.weights, size.model.layers
    return _FLOAT32 * (
        (layers * counts.sharded + size.tables * counts.table) / shards + layers * counts.norms
    )


def checkpoint_bytes(work: Workload) -> int:
    """Ignore compression, which barely shrinks float32, and Adafactor's factors, which are tiny."""
    frozen = work.frozen_parameters + (work.parameters if work.recipe.lora else 0)
    copies = 1 + _moments_per_weight(work) + work.own_sizes.replicated_state
    return _FLOAT32 * (round(_trained_count(work) * copies) + frozen)


def _trained_count(work: Workload) -> int:
    return work.recipe.model.layers * work.lora_per_layer if work.recipe.lora else work.parameters


def _moments_per_weight(work: Workload) -> float:
    recipe = work.recipe
    if recipe.optimizer.factory:
        return work.own_sizes.moments
    if recipe.optimizer.name == "muon":
        return 1 if recipe.lora else 2 - recipe.model.layers * work.weights.sharded / work.parameters
    return 2 if recipe.optimizer.name == "adamw" else 0


def _muon_bytes(work: Workload, gradients: float) -> float:
    """Count the gradients, their momentum, and four copies of the matrices that a device orthogonalizes."""
    model = work.recipe.model
    if work.recipe.optimizer.name != "muon" or work.recipe.lora:
        return 0
    share = model.layers * work.weights.sharded / work.devices
    one_of_each_shape = model.dim * (model.ffn_dim + (model.heads + model.kv_heads) * model.head_dim)
    return 2 * gradients + 4 * _FLOAT32 * (share + one_of_each_shape)


class _ActivationBytes:
    def __init__(self, work: Workload) -> None:
        self._work, self._model = work, work.recipe.model
        model, mesh, tokens, item = self._model, work.mesh, work.device_tokens, work.item_bytes
        tensor = mesh["tensor"]
        self.stream = tokens * model.dim * item
        self._float32_stream = tokens * model.dim * _FLOAT32
        self._head_padding = -(-model.head_dim // _TILE_WIDTH) * _TILE_WIDTH / model.head_dim
        self._queries = tokens * model.heads * model.head_dim * item / tensor
        self._keys = tokens * max(model.kv_heads // tensor, 1) * model.head_dim * item
        scores = tokens * model.heads / tensor * work.recipe.row_length * _FLOAT32
        self._scores = scores if model.kernel_names("tpu")["attention"] == "reference" else 0
        self._hidden = tokens * work.weights.feed_forward / (3 * model.dim) / tensor * item
        rows = 0
        if model.experts:
            arrivals = tokens * model.experts_per_token
            if mesh["expert"] > 1:
                arrivals = mesh["expert"] * exchange_sizes(model, tokens, mesh["expert"]).rows
            rows = grouped_rows(arrivals, model.experts // mesh["expert"])[1]
        self._expert_rows, self._expert_hidden = rows * model.dim * item, rows * model.ffn_dim / tensor * item

    def saved_per_layer(self) -> float:
        remat, attended = self._model.remat, self._queries * self._head_padding
        if remat in ("full", "attention"):
            return self.stream + (attended if remat == "attention" else 0)
        hidden, norms = self._hidden + self._expert_hidden, self._work.size.stream_norms
        if remat == "dots":
            attention = attended + self._queries + 2 * self._keys
            return norms * self.stream + attention + 2 * hidden + self._expert_rows
        attention = 2 * attended + self._queries + 2 * self._all_keys + 2 * self._scores
        feed_forward = 6 * hidden + 2 * self._expert_rows
        return norms * (self.stream + 2 * self._float32_stream) + attention + feed_forward

    def layer_temporaries(self) -> float:
        work, counts = self._work, self._work.weights
        item, tensor = work.item_bytes, work.mesh["tensor"]
        gathered = counts.dense * item / tensor
        experts = counts.experts * item / (tensor * work.mesh["expert"])
        attention = 4 * self._queries * self._head_padding + 4 * self._all_keys + 2 * self._scores
        feed_forward = 4 * self._hidden + 5 * self._expert_hidden + 3 * self._expert_rows
        # The experts' weights and some of their gradients become live only after attention has finished.
        return gathered + 4 * self.stream + feed_forward + max(attention, 4 / 3 * experts)

    def kv_cache(self) -> float:
        return 2 * self._model.layers * self._all_keys * self._work.recipe.train.accumulation

    def loss_temporaries(self) -> float:
        work = self._work
        chunk = vocabulary_chunk(padded_vocabulary(work.vocab_size) // work.mesh["tensor"], self._model.dim)
        logits, matrix = (chunk * size * _FLOAT32 for size in (work.device_tokens, self._model.dim))
        return 2 * self.stream + self._float32_stream + logits + matrix

    @property
    def _all_keys(self) -> float:
        return self._keys * self._head_padding * self._work.mesh["context"]
