"""Count the arithmetic of a traced program's products."""

import math
import re

from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

# The products in each attention kernel, by the end of its name in podctl and in splash attention.
_ATTENTION_PRODUCTS = {
    r"attention_forward|splash.*_fwd": 2,
    r"attention_query_gradient|splash.*_dq": 3,
    r"attention_key_gradients": 4,
    r"attention_backward": 5,
}


def product_flops(jaxpr, dynamic_size=None, devices=1, kernel_flops=None):
    """A Pallas kernel counts by its grid, and what runs on each device `devices` times.

    `dynamic_size` is that of an axis which the data decides. `kernel_flops` counts a kernel in another way.
    """
    total = 0
    for equation in _live_equations(jaxpr):
        name, settings = equation.primitive.name, equation.params
        if name == "dot_general":
            summed = (equation.invars[0].aval.shape[axis] for axis in settings["dimension_numbers"][0][0])
            total += 2 * math.prod(summed) * equation.outvars[0].aval.size
        elif name == "pallas_call" and kernel_flops:
            total += kernel_flops(equation)
        elif name != "while":  # the experts' further rounds, of which an even routing has none
            grid = settings["grid_mapping"].grid if name == "pallas_call" else [settings.get("length", 1)]
            times = math.prod(size if isinstance(size, int) else dynamic_size for size in grid)
            times *= devices if name == "shard_map" else 1
            total += times * sum(
                product_flops(inner, dynamic_size, devices, kernel_flops)
                for inner in jaxprs_in_params(settings)
            )
    return total


def step_flops(traced, work):
    """The FLOPs that all devices perform in a traced train step, which may be another trainer's.

    A kernel counts the products that it is asked for, without the padding of its tiles: attention those
    of causal documents of the full length, and a grouped matmul those of an even routing.
    """
    model, length = work.recipe.model, work.recipe.data.sequence_length
    assert not model.sliding_window
    heads = model.heads / work.mesh["tensor"]
    attention_product = work.device_tokens * heads * model.head_dim * (length + 1)

    def kernel_flops(call):
        name = call.params["name"] or call.params["jaxpr"].debug_info.func_name
        for pattern, products in _ATTENTION_PRODUCTS.items():
            if re.match(pattern, name):
                return products * attention_product
        if re.match("splash.*_dkv", name):  # If it is fused, it returns the queries' gradient too.
            return (2 + len(call.outvars)) * attention_product
        (matrices,) = {value.aval.shape for value in (*call.invars, *call.outvars) if value.aval.ndim == 3}
        return 2 * work.device_tokens * model.experts_per_token * math.prod(matrices[1:])

    return product_flops(
        without_dead_code(traced.jaxpr.jaxpr), devices=work.devices, kernel_flops=kernel_flops
    )


def without_dead_code(jaxpr):
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def _live_equations(jaxpr):
    """JAX 0.10 never eliminates a kernel whose results are unused. It leaves that to XLA."""
    needed = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            yield equation
