"""Models like a recipe's own, from the smallest up."""

import itertools
import math
from collections.abc import Iterator

from trainer.spec.estimates.workload import Workload

_WIDEST = 32_768
_DIM_PER_LAYER = 128  # as in Llama from 7b to 13b, and near that in most others


def size_series(work: Workload) -> list[Workload]:
    """Each is larger than the last: by a layer, until the next width at its usual depth is no larger."""
    widths = [_at_width(work, dim) for dim in _widths(work.recipe.model.head_dim)]
    models = []
    for candidate, wider in itertools.pairwise(widths):
        while candidate.parameters < wider.parameters:
            models.append(candidate)
            candidate = candidate.changed({"model.layers": candidate.recipe.model.layers + 1})
    return models + widths[-1:]


def _widths(head_dim: int) -> Iterator[int]:
    """Round numbers, which many meshes divide."""
    dim = step = math.lcm(head_dim, 256)
    while dim <= max(_WIDEST, step):
        yield dim
        step *= 2 if dim == 8 * step and step < 2048 else 1
        dim += step


def _at_width(work: Workload, dim: int) -> Workload:
    """With the recipe's head size and proportions."""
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
