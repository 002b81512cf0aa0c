"""Estimate a step's FLOPs, and the least time that it takes.

Every row is assumed to be full, and to hold one document.
"""

import math

from trainer.spec.estimates.matrices import (
    held_vocabulary,
    is_recomputed,
    layer_matrices,
    scored_vocabulary,
    scoring_models,
    updates,
)
from trainer.spec.estimates.traffic import Traffic, busiest_link_bytes
from trainer.spec.estimates.workload import ModelSize, StepWork, Workload
from trainer.spec.kernel_sizes import attention_blocks
from trainer.spec.parallelism.experts import multiplied_rows
from trainer.spec.parallelism.remat import KEPT, keeps_logits
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.step import StepSpec

NEWTON_SCHULZ_STEPS = 5


def model_flops(work: StepWork) -> int:
    """Return the forward and backward FLOPs of one step on all devices. As in MFU, remat does not count."""
    recipe, size, length = work.recipe, work.size, work.recipe.data.sequence_length
    forward = _token_forward_flops(size, length)
    # A frozen matrix needs no gradient of its own.
    saved = _token_matmul_flops(size) + _token_unembedding_flops(size) if recipe.lora else 0
    backward = 2 * forward - saved
    without_gradients = sum(_token_forward_flops(frozen, length) for frozen in work.frozen_sizes.values())
    if recipe.has_rollouts:  # The policy samples, and then scores what it sampled.
        without_gradients += 2 * forward
    return round(work.tokens * (updates(work) * (forward + backward) + without_gradients))


def performed_flops(work: Workload) -> int:
    """Add to `model_flops` all recomputation, the masked or padded parts of blocks, and Muon's iteration."""
    model, size = work.recipe.model, work.size
    products = 2 if work.recipe.lora else 3  # the forward product, and one for each gradient
    rows = chosen = float(model.experts_per_token)
    if model.kernel_names("tpu").get("grouped_matmul") == "pallas":
        rows = multiplied_rows(model, work.device_tokens, work.mesh["expert"]) / work.device_tokens
    columns = 0.0  # Each is `model.dim` long, and is multiplied with every token.
    for matrix in layer_matrices(size):
        if is_recomputed(model, matrix.name):
            columns += model.layers * matrix.width * (rows if matrix.is_routed else 1)
        if matrix.is_routed:
            columns += model.layers * matrix.width * products * (rows - chosen)
    if scored := scored_vocabulary(work, size):
        held = held_vocabulary(work, size)
        is_kept = keeps_logits(model.remat, work.device_tokens * held * work.item_bytes)
        columns += work.mesh["tensor"] * (products * (scored - held) + (0 if is_kept else scored))
    training = 2 * model.dim * columns + _token_attention_excess(work.recipe, size, is_trained=True)
    scoring = sum(
        _token_attention_excess(work.recipe, scorer, is_trained=False) for scorer in scoring_models(work)
    )
    added = updates(work) * (work.tokens * training + _muon_flops(work)) + work.tokens * scoring
    return model_flops(work) + round(added)


def newton_schulz_flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return NEWTON_SCHULZ_STEPS * (4 * short**2 * long + 2 * short**3)


def roofline(work: Workload, traffic: Traffic) -> dict[str, float]:
    """Return the seconds that each resource needs at its peak. Traffic between slices has no known peak."""
    family, model, mesh, weights = work.accelerator.family, work.recipe.model, work.mesh, work.weights
    layer = weights.dense + weights.experts / mesh["expert"]
    # Each microbatch reads the weights twice, and writes their gradients unless they are frozen.
    transfers = (2 if work.recipe.lora else 3) * updates(work) * work.recipe.train.accumulation
    streamed = transfers * model.layers * layer * work.item_bytes / mesh["tensor"]
    return {
        "compute": performed_flops(work) / (work.accelerator.peak_flops * work.slices),
        "memory": streamed * family.devices_per_chip / (family.hbm_gb_per_second * 1e9),
        "network": busiest_link_bytes(work, traffic) / family.link_bytes_per_second,
    }


def _muon_flops(work: StepWork) -> int:
    model = work.recipe.model
    if work.recipe.optimizer.name != "muon" or work.recipe.lora:  # An adapter's FLOPs are negligible.
        return 0
    return model.layers * sum(
        matrix.copies * newton_schulz_flops(model.dim, matrix.width) for matrix in layer_matrices(work.size)
    )


def _token_forward_flops(size: ModelSize, length: int) -> float:
    return _token_matmul_flops(size) + _token_attention_flops(size, length) + _token_unembedding_flops(size)


def _token_unembedding_flops(size: ModelSize) -> float:
    return 2 * size.weights.table if size.has_unembedding else 0


def _token_matmul_flops(size: ModelSize) -> float:
    model, weights = size.model, size.weights
    chosen = weights.experts * model.experts_per_token / (model.experts or 1)
    return 2 * model.layers * (weights.dense + weights.router + chosen)


def _token_attention_excess(recipe: StepSpec, size: ModelSize, *, is_trained: bool) -> float:
    """The reference multiplies each query with all keys of the row, and the kernel with whole blocks."""
    model, length = size.model, recipe.data.sequence_length
    repeated = 0 if "attended" in KEPT[model.remat] else 2  # Attention is two products.
    if model.kernel_names("tpu")["attention"] == "pallas":
        usual_window = None if 2 * _global_layers(model) > model.layers else model.sliding_window
        forward = _token_attention_flops(size, length, min(attention_blocks(length, usual_window)[0], length))
        backward_products = 5 + repeated  # It would be 7 with a backward pass that is not fused.
    else:
        forward = _token_attention_flops(size, recipe.row_length, recipe.row_length)
        backward_products = 4 + max(repeated, model.remat != "none")  # Only `none` keeps the scores.
    needed = _token_attention_flops(size, length)
    return forward - needed + (backward_products * forward / 2 - 2 * needed if is_trained else 0)


def _token_attention_flops(size: ModelSize, length: int, block: int = 1) -> float:
    """Count each square of `block` queries and keys in which any query sees a key."""
    model, blocks = size.model, math.ceil(length / block)

    def squares(window: int) -> float:
        reach = min(math.ceil((window - 1) / block) + 1, blocks)
        return reach * (blocks - (reach - 1) / 2)

    local_layers = model.layers - _global_layers(model)
    total = _global_layers(model) * squares(length) + local_layers * squares(model.sliding_window or length)
    return 4 * model.heads * model.head_dim * total * block**2 / length


def _global_layers(model: Model) -> int:
    return model.layers // model.global_every if model.global_every else 0
