"""Counts the kernels' FLOPs for each byte that they move: `.venv/bin/python -m benchmarks.roofline`.

This is arithmetic, and needs only JAX. It walks the grid of each traced kernel, and counts a block as moved
whenever its index changes, at its padded size in HBM. The ridge is a generation's peak FLOP/s over its HBM
bandwidth, by JAX's figures or `plan`'s, whichever gives more. Each cell is the lowest of the forward and
backward kernels, in bfloat16.

Attention has 4 rows of one 2,048-token document, with the heads of the bundled recipes. The experts have
`moe`'s 16,384 rows a device, evenly routed, and a `dim` of 2,048: one expert of width 5,632, or eight of
1,408. `chat` does worse because its heads of 64 fill half of each tile, and `grpo` because its rows have 640
tokens.

Whole blocks are counted. Counting only the FLOPs that the causal mask keeps, no kernel can pass 512 a byte
with `llama`'s heads, which is below a v6e's ridge. Short documents lower it further.
"""

from jax.sharding import AbstractMesh

from tests.support.lowering import abstract_mesh
from tests.support.roofline import intensities, ridge_of
from tests.support.traced_kernels import at, at_bundled_sizes
from trainer.spec.accelerators import FAMILIES


def lowest(mesh: AbstractMesh) -> dict[str, float]:
    cases = at_bundled_sizes(mesh, at(None, mesh))
    return {name: min(min(intensities(each, mesh).values()) for each in cases[name]) for name in cases}


if __name__ == "__main__":
    for number, family in enumerate(FAMILIES):
        mesh = abstract_mesh(family)
        own = lowest(mesh)
        if not number:
            print(f"| | Ridge | {' | '.join(own)} |\n{'|---' * (len(own) + 2)}|")
        cells = (f"{own[name]:,.0f}" for name in own)
        print(f"| {family} | {ridge_of(mesh):.0f} | {' | '.join(cells)} |", flush=True)
