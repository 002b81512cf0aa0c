"""The programs that load, create and check a state lower at full size for a TPU. Nothing is compiled."""

import math
import re

import jax
import pytest
from flax.traverse_util import flatten_dict
from jax.sharding import use_abstract_mesh

from tests.support.corpus import make_recipe
from tests.support.lowering import abstract_mesh
from trainer.checkpoints.integrity import inspect_arrays, split_state
from trainer.models.adapters import merged
from trainer.spec.families import FAMILIES
from trainer.training.step import StepFunctions
from trainer.weights.names import counterparts
from trainer.weights.published import RowExchange

pytestmark = pytest.mark.slow
GIB = 2**30
QWEN_32B = {"dim": 5120, "layers": 64, "heads": 40, "kv_heads": 8, "ffn_dim": 27648, "qkv_bias": True}
MIXTRAL = {"dim": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "ffn_dim": 14336, "experts": 8}


def program_for(model, mesh, **sections):
    recipe = make_recipe(model=model, train={"batch_size": mesh.size}, **sections)
    return StepFunctions(recipe, 152_064, mesh)


def lowered(traced, mesh):
    with use_abstract_mesh(mesh):
        return traced.lower(lowering_platforms=("tpu",)).as_text()


def bytes_per_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def test_lora_on_32b_parameters_takes_half_of_a_v6e_4_and_no_loaded_weight_is_made_again():
    program = program_for(QWEN_32B, mesh := abstract_mesh("v6e", fsdp=4), lora={"rank": 16})
    frozen, saved_each_time = split_state(program.abstract_state, program.layout.frozen_names)

    creation = program.layout.trace_creation({"weights": merged(program.model.abstract, None)})

    assert program.parameters > 32e9
    assert 15.2 < bytes_per_device(frozen) / GIB < 15.3
    assert bytes_per_device(saved_each_time) / GIB < 1.25
    sizes = [
        math.prod(map(int, shape.split("x")))
        for shape in re.findall(r"tensor<([\dx]+)x\D", lowered(creation, mesh))
    ]
    assert max(sizes) == 64 * 16 * 27648  # the largest adapter


@pytest.mark.parametrize(
    ("model", "family", "sizes", "sections"),
    [
        (QWEN_32B, "qwen2", {"fsdp": 4}, {"lora": {}}),
        (MIXTRAL, "mixtral", {"fsdp": 16, "expert": 8, "tensor": 2}, {"task": "dpo"}),
    ],
    ids=["lora", "dpo"],
)
@pytest.mark.long_except("lora")
def test_the_state_is_drawn_loaded_and_checked_at_full_size(model, family, sizes, sections):
    program = program_for(model, mesh := abstract_mesh("v6e", **sizes), **sections)
    weights, state = flatten_dict(program.model.abstract), program.abstract_state

    with use_abstract_mesh(mesh):
        creation, checksums = program.layout.trace_creation({}), inspect_arrays.trace(jax.tree.leaves(state))

    assert "threefry" in lowered(creation, mesh)
    assert [leaf.dtype for leaf in jax.tree.leaves(creation.out_info)] == [
        leaf.dtype for leaf in jax.tree.leaves(state)
    ]
    assert f"tensor<{len(jax.tree.leaves(state))}x2xui32>" in lowered(checksums, mesh)
    texts = {}
    for path, theirs in counterparts(program.model, FAMILIES[family], 152_064).items():
        if len(theirs.shape) == 2 and path[-1] != "router":
            exchange = RowExchange(weights[path], theirs)
            with use_abstract_mesh(mesh):
                traced = exchange.run.trace(exchange.rows)
            assert (traced.out_info.shape, traced.out_info.dtype) == (
                weights[path].shape,
                weights[path].dtype,
            )
            assert bytes_per_device(exchange.rows) <= 1.01 * bytes_per_device(weights[path])
            texts[path[-1]] = lowered(traced, mesh)
    assert "all_to_all" in texts["up"]
    assert ("xf32>" in "".join(texts.values())) == ("lora" not in sections)
