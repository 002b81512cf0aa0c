"""A step's arithmetic and traffic, and the least time that they take.

Every row counts as full, and as one document.
"""

from collections import Counter
from collections.abc import Mapping

from trainer.spec.estimates.workload import ModelSize, StepWork, Workload
from trainer.spec.parallelism.experts import exchange_sizes

BETWEEN_SLICES = "between-slices"
NEWTON_SCHULZ_STEPS = 5


def model_flops(work: StepWork) -> int:
    """Of one step over all devices, forward and backward. Nothing recomputed counts, as in MFU."""
    recipe, size, length = work.recipe, work.size, work.recipe.data.sequence_length
    forward = _forward(size, length)
    # A frozen matrix needs no gradient of its own.
    backward = 2 * forward - (_layer_products(size) + _table(size) if recipe.lora else 0)
    without_gradients = sum(_forward(frozen, length) for frozen in work.frozen_sizes.values())
    if recipe.has_rollouts:  # The policy samples, and then scores what it sampled.
        without_gradients += 2 * forward
    return round(work.tokens * (_updates(work) * (forward + backward) + without_gradients))


def performed_flops(work: Workload) -> int:
    """With what remat, the loss and the attention kernel compute again, and with Muon's iteration."""
    model = work.recipe.model
    again, attention = _table(work.size), _attention(work.size, work.recipe.data.sequence_length)
    if model.kernel_names("tpu")["attention"] == "pallas":
        again += 0.5 * attention  # Its backward pass takes five products, or seven unfused, and not four.
    if model.remat == "full":
        again += attention
    if model.remat in ("attention", "full"):
        # No gradient needs the result of a product that ends the layer, unless a norm follows.
        last = work.weights.feed_forward // 3 + (model.dim**2 if model.parallel_block else 0)
        again += _layer_products(work.size) - (0 if model.has_post_norms else 2 * model.layers * last)
    return model_flops(work) + round(_updates(work) * (work.tokens * again + _muon_flops(work)))


def newton_schulz_flops(rows: int, columns: int) -> int:
    """Of Muon's iteration on one matrix."""
    short, long = sorted((rows, columns))
    return NEWTON_SCHULZ_STEPS * (4 * short**2 * long + 2 * short**3)


def estimate_traffic(work: Workload) -> dict[str, int]:
    """The bytes that one device sends in a step, by the kind of collective."""
    model, mesh, weights, item = work.recipe.model, work.mesh, work.weights, work.item_bytes
    layers, tensor, context, expert = model.layers, mesh["tensor"], mesh["context"], mesh["expert"]
    passes = 3 if model.remat in ("attention", "full") else 2
    stream = work.device_tokens * model.dim * item
    sent: Counter[str] = Counter()

    def ring(kind: str, size: float, devices: int) -> None:
        sent[kind] += round(work.recipe.train.accumulation * size * (devices - 1) / devices)

    dense = (
        (layers * (weights.attention + weights.feed_forward + weights.own) + 2 * weights.table)
        * item
        / tensor
    )
    experts = layers * weights.experts * item / (tensor * expert)
    for size, shards in ((dense, work.weight_shards), (experts, work.weight_shards // expert)):
        ring("all-gather", 2 * size, shards)
        ring("reduce-scatter", size, shards)
        ring("all-reduce", 2 * size / shards, mesh["data"] // work.slices)
        ring(BETWEEN_SLICES, 2 * size / shards / (mesh["data"] // work.slices), work.slices)
    ring("all-reduce", 2 * (passes + 2) * layers * stream, tensor)
    if context > 1:
        keys = 2 * layers * stream * context * max(model.kv_heads // tensor, 1) / model.heads
        ring("all-gather", (passes - 1) * keys, context)
        ring("reduce-scatter", keys, context)
        sent["collective-permute"] += work.recipe.train.accumulation * passes * layers * stream // tensor
    if expert > 1:
        rows = expert * exchange_sizes(model, work.device_tokens, expert).rows
        ring("all-to-all", 2 * passes * layers * rows * model.dim * item, expert)
    return {kind: size for kind, size in sorted(sent.items()) if size}


def roofline(work: Workload, traffic: Mapping[str, int]) -> dict[str, float]:
    """Seconds that each resource needs at its peak. The network between slices has no known peak."""
    family, model, mesh, weights = work.accelerator.family, work.recipe.model, work.mesh, work.weights
    layer = weights.attention + weights.feed_forward + weights.own + weights.experts / mesh["expert"]
    # Each microbatch reads the weights twice, and writes their gradients.
    streamed = 3 * work.recipe.train.accumulation * model.layers * layer * work.item_bytes / mesh["tensor"]
    within_slice = sum(size for kind, size in traffic.items() if kind != BETWEEN_SLICES)
    return {
        "compute": performed_flops(work) / (work.accelerator.peak_flops * work.slices),
        "memory": streamed * family.devices_per_chip / (family.hbm_gb_per_second * 1e9),
        "network": within_slice / (family.link_gb_per_second * 1e9),
    }


def _muon_flops(work: StepWork) -> int:
    model = work.recipe.model
    if work.recipe.optimizer.name != "muon" or work.recipe.lora:  # An adapter's are too few to count.
        return 0
    widths = [model.heads * model.head_dim, model.kv_heads * model.head_dim] * 2 + [model.experts or 0]
    widths += [work.weights.feed_forward // (3 * model.dim)] * 3
    of_experts = 3 * (model.experts or 0) * newton_schulz_flops(model.dim, model.ffn_dim)
    return model.layers * (of_experts + sum(newton_schulz_flops(model.dim, width) for width in widths))


def _updates(work: StepWork) -> int:
    return work.recipe.rl.updates if work.recipe.has_rollouts else 1


def _forward(size: ModelSize, length: int) -> float:
    """This and all that follow: for one token, forward, in all layers."""
    return _layer_products(size) + _attention(size, length) + _table(size)


def _table(size: ModelSize) -> float:
    return 2 * size.weights.table if size.has_unembedding else 0


def _layer_products(size: ModelSize) -> float:
    model, weights = size.model, size.weights
    chosen = weights.experts * model.experts_per_token / (model.experts or 1)
    return (
        2 * model.layers * (weights.attention + weights.feed_forward + weights.router + weights.own + chosen)
    )


def _attention(size: ModelSize, length: int) -> float:
    model = size.model
    whole = model.layers // model.global_every if model.global_every else 0
    window = min(model.sliding_window or length, length)
    keys = whole * (length + 1) / 2 + (model.layers - whole) * (window - window * (window - 1) / (2 * length))
    return 4 * model.heads * model.head_dim * keys
