"""Layers that differ in kind and shape, scanned as a repeating group."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from tests.support.meshes import mesh_of
from tests.support.peer import own_outputs
from trainer.models.abstract_model import AbstractModel
from trainer.models.context import LayerContext
from trainer.models.decoder import PLAIN
from trainer.models.generator import Generator
from trainer.models.sampling import Sampling, sample
from trainer.models.stacks import stacks_of
from trainer.spec.recipe.model import Model
from trainer.tasks.encodings.examples import EXAMPLE_FIELDS, prompt_fields

pytestmark = pytest.mark.unit

SIZES = {"dim": 16, "heads": 2, "ffn_dim": 24}
IDS = np.random.default_rng(0).integers(256, size=(2, 9))
# Its token mixer adds each token's predecessor, and so keeps one vector for decoding in place of a KV cache.
SHIFT = """
import jax.numpy as jnp
from flax import nnx
from trainer.models.layers import TokenMixer, weight

class Shift(TokenMixer):
    def __init__(self, setup):
        self.matrix = weight(setup, (setup.model.dim,) * 2, (None, None))

    @staticmethod
    def empty_state(model, layers, rows, length, dtype):
        return jnp.zeros((layers, rows, 1, model.dim), dtype)

    def __call__(self, x, context):
        last = x[:, :1] if context.state is None else context.state[context.index]
        if context.state is not None:
            context.state = context.state.at[context.index].set(x[:, -1:])
        before = jnp.concatenate([last, x[:, :-1]], axis=1)
        return x + jnp.where(context.positions[..., None] > 0, before, 0) @ self.matrix[...]
"""


class Widening(Model):
    """Its global layers have fewer and wider key heads, and only they have experts."""

    def layer_at(self, layer):
        changes = {"given_head_dim": 12, "kv_heads": 1, "experts": 2}
        return self if self.window_at(layer) else self.model_copy(update=changes)


@pytest.fixture(params=["kinds", "shapes", "no repeat"])
def hybrid(request, tmp_path):
    (tmp_path / "shift.py").write_text(SHIFT)
    shift = {"layer": f"{tmp_path}/shift.py:Shift", "layer_every": 2}
    settings = {
        "kinds": Model.model_validate(SIZES | shift | {"layers": 4}),
        "shapes": Widening.model_validate(SIZES | {"layers": 6, "sliding_window": 3, "global_every": 3}),
        "no repeat": Model.model_validate(SIZES | shift | {"layers": 3}),
    }[request.param]
    model, rng = AbstractModel(settings, 259, PLAIN, "float32", mesh_of()), np.random.default_rng(1)
    return model, jax.tree.map(lambda leaf: rng.normal(0, 0.4, leaf.shape).astype("f"), model.abstract)


@given(st.integers(1, 40), st.integers(1, 40))
def test_the_groups_run_every_layer_once_and_in_order(layers, every):
    keys = {"layers": max(layers, every), "layer": "own.py:Layer", "layer_every": every}
    model = Model.model_validate(SIZES | keys)
    stacks, repeats = stacks_of(model)

    groups = np.hstack([np.reshape(stack.numbers, (repeats, -1)) for stack in stacks])

    assert groups.ravel().tolist() == list(range(model.layers))
    assert all(bool(stack.model.layer) == ((n + 1) % every == 0) for stack in stacks for n in stack.numbers)
    assert model.layers % every or len(stacks) <= 2


def test_layers_that_differ_only_in_their_window_stay_one_stack():
    (stack,), _ = stacks_of(Model.model_validate({"preset": "gemma3-1b"}))
    assert (stack.name, len(stack.numbers)) == ("layers", 26)


def test_the_scan_equals_a_loop_over_the_layers(hybrid):
    model, weights = hybrid
    positions = np.broadcast_to(np.arange(9), IDS.shape)
    places = sorted((n, index, stack) for stack in model.stacks for index, n in enumerate(stack.numbers))

    @jax.jit
    def both(weights):
        decoder, routers = model.bind(weights), []
        x, rows = decoder.embed(IDS), decoder.packed_rows(np.ones_like(IDS), positions)
        for number, index, stack in places:
            structure, stacked = nnx.split(getattr(decoder, stack.name))
            layer = nnx.merge(structure, jax.tree.map(lambda array, index=index: array[index], stacked))
            context = LayerContext(stack.model, jnp.int32(number), rows, decoder.attention, None, index)
            x = layer(x, context)
            routers += [context.routers.z] if context.routers else []
        hidden, totals = decoder(IDS, np.ones_like(IDS), positions)
        return (decoder.final_norm(x), jnp.array(routers)), (hidden, totals.z if totals else jnp.array([]))

    with jax.set_mesh(model.mesh):
        looped, scanned = both(weights)

    assert len(model.stacks) > 1
    for expected, result in zip(looped, scanned, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_decoding_with_each_mixers_state_gives_the_tokens_of_a_whole_pass(hybrid):
    model, weights = hybrid
    prompts, rules = [IDS[0].tolist(), IDS[1, :4].tolist()], Sampling(6, 0)
    fields = dict(zip(EXAMPLE_FIELDS, np.stack([prompt_fields(ids, 9) for ids in prompts], 1), strict=True))

    with jax.set_mesh(model.mesh):
        run = jax.jit(lambda w: sample(model.bind(w), fields, np.array([999]), jax.random.key(0), rules))
        short = run(weights)[0][1].tolist()

    assert own_outputs(model, weights, [prompts[1] + short])[0, 3:-1].argmax(-1).tolist() == short
    assert list(Generator(model, dict(weights)).generate(prompts[1], [], 0, rules)) == short
