"""The kernels' FLOPs for each byte that they move, beside each generation's ridge. It needs only JAX."""

from tests.support.lowering import abstract_mesh
from tests.support.roofline import intensities, ridge_of
from tests.support.traced_kernels import at, at_bundled_sizes
from trainer.spec.accelerators import FAMILIES
from trainer.spec.kernel_sizes import RELEASED


def lowest(mesh, sizes):
    cases = at_bundled_sizes(mesh, at(sizes, mesh))
    return {name: min(min(intensities(each, mesh).values()) for each in cases[name]) for name in cases}


if __name__ == "__main__":
    for number, family in enumerate(FAMILIES):
        mesh = abstract_mesh(family)
        own, released = lowest(mesh, None), lowest(mesh, RELEASED)
        if not number:
            print(f"| | Ridge | {' | '.join(own)} |\n{'|---' * (len(own) + 2)}|")
        cells = (f"{own[name]:,.0f} ({released[name]:,.0f})" for name in own)
        print(f"| {family} | {ridge_of(mesh):.0f} | {' | '.join(cells)} |", flush=True)
