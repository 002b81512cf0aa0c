"""The sizes of a recipe's model that `plan --largest` chooses among."""

import itertools
import math
from collections.abc import Iterator

from trainer.spec.estimates.workload import Workload

_WIDEST = 32_768
_DIM_PER_LAYER = 128  # Llama 7B and 13B have this ratio, and most other models are near it.


def size_series(work: Workload) -> list[Workload]:
    """List models like the recipe's, from the smallest up. Each width gains layers up to the next one."""
    widths = [_at_width(work, dim) for dim in _widths(work.recipe.model.head_dim)]
    models = []
    for candidate, wider in itertools.pairwise(widths):
        while candidate.parameters < wider.parameters:
            models.append(candidate)
            candidate = candidate.changed({"model.layers": candidate.recipe.model.layers + 1})
    return models + widths[-1:]


def _widths(head_dim: int) -> Iterator[int]:
    """Yield round widths, which many meshes divide."""
    dim = step = math.lcm(head_dim, 256)
    while dim <= max(_WIDEST, step):
        yield dim
        if dim == 8 * step and step < 2048:
            step *= 2
        dim += step


def _at_width(work: Workload, dim: int) -> Workload:
    """Scale the model to the width `dim`, keeping its head size and its proportions."""
    model = work.recipe.model
    heads = dim // model.head_dim
    max_kv_heads = max(heads * model.kv_heads // model.heads, 1) if model.kv_heads > 1 else 1
    sizes = {
        "dim": dim,
        "given_head_dim": None,
        "layers": dim // _DIM_PER_LAYER,
        "heads": heads,
        "kv_heads": max(count for count in range(1, max_kv_heads + 1) if heads % count == 0),
        "ffn_dim": max(round(dim * model.ffn_dim / model.dim / 256), 1) * 256,
    }
    return work.changed({f"model.{key}": size for key, size in sizes.items()})
