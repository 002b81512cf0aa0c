import functools
import math
import re

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from hypothesis import given
from hypothesis import strategies as st

from tests.support.corpus import make_recipe
from tests.support.meshes import mesh_of
from trainer.models.abstract_model import shardings_of
from trainer.spec.estimates.costs import newton_schulz_flops
from trainer.spec.families import PRESETS
from trainer.training.optimizer import build_optimizer
from trainer.training.step import StepFunctions
from trainer.training.whole_matrices import MatrixGroup, assign_matrices

MIXTURE = {"experts": 4, "shared_experts": 1, "kv_heads": 1, "qkv_bias": True}
MUON = {"name": "muon", "weight_decay": 0, "clip_norm": None}


def compiled_update(model, mesh):
    recipe = make_recipe(model=model, optimizer=MUON)
    program = StepFunctions(recipe, 259, mesh_of(**mesh))
    optimizer, weights = build_optimizer(recipe.optimizer, program.model.axes), program.model.abstract
    state = program.abstract_state["optimizer"]
    update = jax.jit(lambda g, s: optimizer.update(g, s, g), out_shardings=shardings_of((weights, state)))
    with jax.set_mesh(program.mesh):
        return update.lower(weights, state).compile(), weights, state


@functools.cache
def three_steps(**mesh):
    """By each weight's path: its gradients, and its directions."""
    update, weights, state = compiled_update(MIXTURE, mesh)
    state, steps = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state), []
    rng = np.random.default_rng(0)
    for _ in range(3):
        gradients = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, "f") / 100, weights)
        directions, state = update(gradients, state)
        steps.append((gradients, directions))
    return [flatten_dict(each) for each in jax.tree.map(lambda *leaves: np.stack(leaves), *steps)]


def test_each_matrix_of_each_layer_and_expert_moves_as_in_pytorch_and_all_else_as_in_adam(peer):
    gradients, directions = three_steps()
    matrices = [
        path for path in gradients if path[0] == "layers" and not path[-1].endswith(("scale", "bias"))
    ]
    assert len(matrices) == 4 + 1 + 3 + 3

    for path in matrices:
        for place in np.ndindex(gradients[path].shape[1:-2]):
            theirs = -np.array(peer("muon", gradients[path][:, *place].tolist()))
            errors = np.linalg.norm(directions[path][:, *place] - theirs, axis=(1, 2))
            assert (errors < 0.04 * np.linalg.norm(theirs, axis=(1, 2))).all(), (path, place)
    adam = optax.scale_by_adam(0.9, 0.95)
    for path in gradients.keys() - matrices:
        state = adam.init(gradients[path][0])
        for gradient, found in zip(gradients[path], directions[path], strict=True):
            expected, state = adam.update(gradient, state)
            np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "mesh",
    [{"fsdp": 8}, {"data": 2, "expert": 2, "tensor": 2}, {"data": 8}, {"fsdp": 2, "expert": 2, "context": 2}],
    ids=str,
)
@pytest.mark.long_except("tensor")
def test_the_mesh_changes_no_update(mesh):
    for path, found in three_steps(**mesh)[1].items():
        np.testing.assert_allclose(found, three_steps()[1][path], atol=2e-5, err_msg=str(path))


def flops_of_the_busiest_device(text):
    """Of the products in a partitioned program, where a device takes one branch of a conditional."""
    found = re.findall(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S)
    bodies = {name: body for _, name, body in found}

    def flops(name):
        shapes = {
            value: [int(size) for size in sizes.split(",") if size]
            for value, sizes in re.findall(r"%(\S+) = \w+\[([\d,]*)\]", bodies[name])
        }
        total = 0
        for line in bodies[name].splitlines():
            if dot := re.search(r"%(\S+) = \S+ dot\(%([^,]+),.*lhs_contracting_dims=\{(\d)\}", line):
                total += 2 * math.prod(shapes[dot[1]]) * shapes[dot[2]][int(dot[3])]
            elif loop := re.search(r'body=%([^\s,]+).*"known_trip_count":\{"n":"(\d+)"', line):
                total += int(loop[2]) * flops(loop[1])
            elif branches := re.search(r"branch_computations=\{(.*?)\}", line):
                total += max(map(flops, re.findall(r"%([^\s,]+)", branches[1])))
            elif called := re.search(r"(?:calls|to_apply)=%([^\s,]+)", line):
                total += flops(called[1])
        return total

    return flops(next(name for is_entry, name, _ in found if is_entry))


@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        (PRESETS["llama-tiny"], {"fsdp": 8}),
        (PRESETS["llama-1b"], {"data": 2, "fsdp": 2, "tensor": 2}),
        (PRESETS["moe-tiny"], {"fsdp": 2, "expert": 4}),
    ],
    ids=["14 matrices", "154 matrices", "experts"],
)
def test_no_device_does_much_more_than_its_share_of_the_iteration(model, mesh):
    update, weights, _ = compiled_update(model, mesh)
    stacks = [leaf.shape for leaf in jax.tree.leaves(weights["layers"]) if leaf.ndim > 2]
    share = sum(math.prod(shape[:-2]) * newton_schulz_flops(*shape[-2:]) for shape in stacks) / 8

    busiest = flops_of_the_busiest_device(update.as_text())

    assert 1 <= busiest / share <= 1.25


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 99), st.sampled_from([1, 2, 8])), min_size=1))
def test_each_matrix_is_dealt_once_to_a_device_that_has_a_shard_of_it(described):
    piles = [MatrixGroup(count, cost, np.arange(8).reshape(parts, -1)) for count, cost, parts in described]

    for pile, hands in zip(piles, assign_matrices(piles, 8), strict=True):
        for holders in pile.holders:
            assert sorted(hands[holders][hands[holders] >= 0]) == list(range(pile.matrices))
