"""What a step costs. It needs only JAX, so that a peer's environment can count in the same way."""

from jax.interpreters.partial_eval import dce_jaxpr

from tests.support.flops import product_flops


def figures_of(traced, devices: int) -> dict[str, int]:
    """The products of all devices, without those whose result is unused; and one device's memory."""
    jaxpr, memory = traced.jaxpr.jaxpr, traced.lower().compile().memory_analysis()
    return {
        "flops": product_flops(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], devices=devices),
        "bytes": memory.argument_size_in_bytes + memory.temp_size_in_bytes,
    }
