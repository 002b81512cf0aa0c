"""Estimate a step's FLOPs, and the least time that it takes.

Every row is assumed to be full, and to hold one document.
"""

from trainer.spec.estimates.traffic import Traffic, busiest_link_bytes
from trainer.spec.estimates.workload import ModelSize, StepWork, Workload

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
    return round(work.tokens * (_updates(work) * (forward + backward) + without_gradients))


def performed_flops(work: Workload) -> int:
    """Add to `model_flops` Muon's iteration, and what remat, the loss and the attention kernel recompute."""
    model = work.recipe.model
    recomputed = _token_unembedding_flops(work.size)
    attention = _token_attention_flops(work.size, work.recipe.data.sequence_length)
    if model.kernel_names("tpu")["attention"] == "pallas":
        recomputed += 0.5 * attention  # Its backward pass has five products (seven unfused), not four.
    if model.remat == "full":
        recomputed += attention
    if model.remat in ("attention", "full"):
        # No gradient needs the result of a product that ends the layer, unless a norm follows.
        last_matrix = work.weights.feed_forward // 3 + (model.dim**2 if model.parallel_block else 0)
        unused = 0 if model.has_post_norms else 2 * model.layers * last_matrix
        recomputed += _token_matmul_flops(work.size) - unused
    return model_flops(work) + round(_updates(work) * (work.tokens * recomputed + _muon_flops(work)))


def newton_schulz_flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return NEWTON_SCHULZ_STEPS * (4 * short**2 * long + 2 * short**3)


def roofline(work: Workload, traffic: Traffic) -> dict[str, float]:
    """Return the seconds that each resource needs at its peak. Traffic between slices has no known peak."""
    family, model, mesh, weights = work.accelerator.family, work.recipe.model, work.mesh, work.weights
    layer = weights.dense + weights.experts / mesh["expert"]
    # Each microbatch reads the weights twice, and writes their gradients.
    streamed = 3 * work.recipe.train.accumulation * model.layers * layer * work.item_bytes / mesh["tensor"]
    return {
        "compute": performed_flops(work) / (work.accelerator.peak_flops * work.slices),
        "memory": streamed * family.devices_per_chip / (family.hbm_gb_per_second * 1e9),
        "network": busiest_link_bytes(work, traffic) / family.link_bytes_per_second,
    }


def _muon_flops(work: StepWork) -> int:
    model = work.recipe.model
    if work.recipe.optimizer.name != "muon" or work.recipe.lora:  # An adapter's FLOPs are negligible.
        return 0
    widths = [model.heads * model.head_dim, model.kv_heads * model.head_dim] * 2 + [model.experts or 0]
    widths += [work.weights.feed_forward // (3 * model.dim)] * 3
    expert_flops = 3 * (model.experts or 0) * newton_schulz_flops(model.dim, model.ffn_dim)
    return model.layers * (expert_flops + sum(newton_schulz_flops(model.dim, width) for width in widths))


def _updates(work: StepWork) -> int:
    return work.recipe.rl.updates if work.recipe.has_rollouts else 1


def _token_forward_flops(size: ModelSize, length: int) -> float:
    return _token_matmul_flops(size) + _token_attention_flops(size, length) + _token_unembedding_flops(size)


def _token_unembedding_flops(size: ModelSize) -> float:
    return 2 * size.weights.table if size.has_unembedding else 0


def _token_matmul_flops(size: ModelSize) -> float:
    model, weights = size.model, size.weights
    chosen = weights.experts * model.experts_per_token / (model.experts or 1)
    return 2 * model.layers * (weights.dense + weights.router + chosen)


def _token_attention_flops(size: ModelSize, length: int) -> float:
    model = size.model
    global_layers = model.layers // model.global_every if model.global_every else 0
    window = min(model.sliding_window or length, length)
    mean_local_keys = window - window * (window - 1) / (2 * length)
    keys = global_layers * (length + 1) / 2 + (model.layers - global_layers) * mean_local_keys
    return 4 * model.heads * model.head_dim * keys
