"""On CPUs, no collective may run while a loop with collectives does."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.meshes import mesh_of
from trainer.runtime.cpu_schedule import donated
from trainer.sharding import after, constrain, gather_along, per_device

pytestmark = pytest.mark.unit
ROWS = np.arange(8, dtype="f")[:, None]


def gathered_sum(x):
    return x + gather_along("batch", x, 0).sum()


def looped(x):
    return jax.lax.fori_loop(0, 3, lambda _, x: gathered_sum(x), x)


def compiled(function):
    with jax.set_mesh(mesh_of(fsdp=2)):
        return jax.jit(per_device(function, [("batch",)], ("batch",))).lower(ROWS).compile()


def test_a_collective_that_does_not_wait_for_a_loop_runs_before_it():
    def deep_beside_a_loop(x):
        late = x
        for _ in range(4):
            late = gathered_sum(jnp.sin(late))
        return gathered_sum(looped(x) + late)

    entry = compiled(deep_beside_a_loop).as_text().partition("ENTRY")[2]

    assert re.findall(r" (while|all-gather)\(", entry) == [*["all-gather"] * 4, "while", "all-gather"]


def test_two_independent_loops_are_refused_until_one_comes_after_the_other():
    def in_turn(x):
        first = looped(x)
        return first - looped(after(first, 2 * x))

    with pytest.raises(jax.errors.JaxRuntimeError, match="could swap their data"):
        compiled(lambda x: looped(x) - looped(2 * x))
    # Each turn multiplies the sum, 28, by 9.
    np.testing.assert_array_equal(compiled(in_turn)(ROWS), -(ROWS + 28 * (1 + 9 + 81)))


def test_a_program_that_donates_an_argument_keeps_that_alias():
    with jax.set_mesh(mesh := mesh_of(fsdp=2)):
        program = jax.jit(per_device(looped, [("batch",)], ("batch",)), donate_argnums=donated(mesh, 0))
        lowered = program.lower(constrain(jnp.array(ROWS), "batch"))

    assert ("input_output_alias" in lowered.compile().as_text()) == lowered.args_info[0][0].donated
