"""Estimate a step's peak memory on one TPU device, without the compiler.

The terms are the buffers that are live at the peak of compiled steps. `benchmarks/plan.py` compares the sum
with the compiler's own figure: run it after any change to the model or the step.
"""

from typing import NamedTuple

from trainer.spec.estimates.activations import Activations
from trainer.spec.estimates.workload import ModelSize, Workload

_FLOAT32 = 4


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
    recipe, model, counts, item = work.recipe, work.recipe.model, work.weights, work.item_bytes
    shards = work.weight_shards * work.mesh["tensor"]
    frozen = sum(_weight_bytes(work.frozen_sizes[name], shards, item) for name in recipe.stored_frozen_models)
    frozen += _weight_bytes(work.size, shards, item) if recipe.lora else 0
    trained = _trained_bytes(work)
    # The step casts the trained matrices before the first layer, and their gradients have that type too.
    narrowed = trained if recipe.lora else _weight_bytes(work.size, shards, item)
    cast, gradients = narrowed if item < _FLOAT32 else 0, trained if recipe.train.loss else narrowed
    accumulated = trained if recipe.train.accumulation > 1 else 0

    sizes = Activations(work, work.mesh)
    kept = cast + model.layers * sizes.saved_per_layer(model.remat)
    in_the_layers = kept + gradients + sizes.layer_temporaries()
    # The loss has a copy of its table in chunks, and that copy's gradient.
    in_the_loss = kept + sizes.kept_logits(model.remat) + sizes.loss_temporaries()
    in_the_loss += 2 * item * counts.table / shards
    in_the_embedding = cast + gradients + sizes.embedding_temporaries()
    in_the_update = max(gradients + trained if cast else trained, _muon_bytes(work, trained))
    in_the_step = accumulated + max(in_the_layers, in_the_loss, in_the_embedding, in_the_update)
    in_sampling = cast + sizes.sampling() if recipe.has_rollouts else 0
    return Memory(
        round(trained + frozen), round(_optimizer_bytes(work)), round(max(in_the_step, in_sampling))
    )


def update_bytes(work: Workload) -> float:
    """Return what one device reads and writes to sum the microbatches' gradients and update its state."""
    trained = _trained_bytes(work)
    return 2 * (work.recipe.train.accumulation * trained + trained + _optimizer_bytes(work))


def _trained_bytes(work: Workload) -> float:
    shards, tensor = work.weight_shards, work.mesh["tensor"]
    if not work.recipe.lora:
        return _weight_bytes(work.size, shards * tensor, _FLOAT32)
    on_stream, others = work.lora_factors
    return _FLOAT32 * work.recipe.model.layers * (on_stream / shards + others / tensor)


def _optimizer_bytes(work: Workload) -> float:
    replicated = _FLOAT32 * work.own_sizes.replicated_state * _trained_count(work)
    return _moments_per_weight(work) * _trained_bytes(work) + replicated


def _weight_bytes(size: ModelSize, shards: int, item: int) -> float:
    """`item` is the size of a built-in matrix's entries. All other weights are float32."""
    counts, layers = size.weights, size.model.layers
    matrices = (counts.dense + counts.experts) * (_FLOAT32 if size.model.layer else item)
    sharded = layers * (matrices + _FLOAT32 * counts.router) + size.tables * counts.table * item
    return sharded / shards + _FLOAT32 * layers * counts.norms


def checkpoint_bytes(work: Workload) -> int:
    """Count the trained weights and their optimizer state, since a run stores frozen weights only once.

    Ignore compression, which barely shrinks float32, and Adafactor's factors, which are tiny.
    """
    copies = 1 + _moments_per_weight(work) + work.own_sizes.replicated_state
    return _FLOAT32 * round(_trained_count(work) * copies)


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
