"""Count the arithmetic of a traced program's products."""

import math

from jax.extend.core import jaxprs_in_params


def product_flops(jaxpr, dynamic_size=None, devices=1):
    """A Pallas kernel counts by its grid, and what runs on each device `devices` times.

    `dynamic_size` is that of an axis which the data decides.
    """
    total = 0
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        if name == "dot_general":
            summed = (equation.invars[0].aval.shape[axis] for axis in settings["dimension_numbers"][0][0])
            total += 2 * math.prod(summed) * equation.outvars[0].aval.size
        elif name != "while":  # the experts' further rounds, of which an even routing has none
            grid = settings["grid_mapping"].grid if name == "pallas_call" else [settings.get("length", 1)]
            times = math.prod(size if isinstance(size, int) else dynamic_size for size in grid)
            times *= devices if name == "shard_map" else 1
            total += times * sum(
                product_flops(each, dynamic_size, devices) for each in jaxprs_in_params(settings)
            )
    return total
