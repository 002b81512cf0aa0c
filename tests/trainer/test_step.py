import math
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, use_abstract_mesh

from tests.support.corpus import make_recipe
from tests.support.lowering import abstract_mesh
from tests.support.meshes import MESHES_OF_8
from tests.support.steps import program_for, train, uneven_rows
from trainer.data.stream.batch import HostBatch
from trainer.sharding import spec_of
from trainer.spec.parallelism.mesh import AXES
from trainer.spec.parallelism.remat import KEPT
from trainer.spec.recipe.step import Optimizer
from trainer.training.optimizer import build_optimizer
from trainer.training.placement import BatchPlacement, lanes_for
from trainer.training.schedule import Schedule
from trainer.training.step import StepFunctions


@pytest.fixture(scope="module")
def plain():
    return train(program_for(model={"remat": "none"}))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"mesh": {"data": 2, "fsdp": 2, "tensor": 2}, "accumulation": 4},
        {"mesh": {"fsdp": 8}, "model": {"remat": "dots"}},
        {"mesh": {"fsdp": 2, "context": 4}, "model": {"remat": "attention", "attention": "pallas"}},
    ],
    ids=str,
)
@pytest.mark.long_except("'data': 2")
def test_mesh_remat_and_accumulation_change_no_loss_or_gradient(plain, options):
    np.testing.assert_allclose(train(program_for(**options))[0], plain, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.long
def test_adapters_biases_and_one_key_head_train_alike_on_a_mesh_of_replicas():
    model = {"kv_heads": 1, "qkv_bias": True, "tied_embeddings": True, "scale_embeddings": True}
    history, _ = train(program_for(model=model, lora={"rank": 4}))

    model |= {"remat": "qkv", "attention": "pallas"}
    split = program_for({"data": 2, "fsdp": 2, "tensor": 2}, model=model, lora={"rank": 4}, accumulation=2)

    np.testing.assert_allclose(train(split)[0], history, rtol=1e-5)


@pytest.mark.parametrize(("remat", "lora"), [*((remat, None) for remat in KEPT), ("none", {"rank": 2})])
def test_no_policy_keeps_a_gathered_matrix(remat, lora):
    program = program_for({"fsdp": 8}, model={"remat": remat, "dim": 40, "ffn_dim": 72}, lora=lora)
    equations = program.trace_train_step().jaxpr.eqns

    stacked = {result.aval.shape for loop in equations if "length" in loop.params for result in loop.outvars}

    assert (2, 16, 16, 40) in stacked  # the input of both layers
    assert not [shape for shape in stacked if math.prod(shape) == 8 * 2 * 40 * 72]  # a copy on each device


@pytest.mark.parametrize(("precision", "expected"), [("float32", True), ("bfloat16", False)])
def test_a_float32_run_asks_a_tpu_for_float32_products(precision, expected):
    recipe = make_recipe(model={"attention": "reference"}, train={"precision": precision})
    program = StepFunctions(recipe, 259, abstract_mesh("v5e", fsdp=4))

    with use_abstract_mesh(program.mesh):
        text = program.trace_train_step().lower(lowering_platforms=("tpu",)).as_text()

    assert {"HIGHEST" in line for line in text.splitlines() if "dot_general" in line} == {expected}


@pytest.mark.slow
@pytest.mark.long
def test_300_steps_in_bfloat16_track_those_in_float32():
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    rows = text[np.random.default_rng(0).integers(len(text) - 17, size=(300, 16, 1)) + np.arange(17)]
    full = uneven_rows() | {"segments": np.ones((16, 16), np.int32)}
    batches = [full | {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]} for tokens in rows]

    def losses(precision):
        program = program_for({"data": 2, "fsdp": 2}, precision=precision, accumulation=2)
        return train(program, batches=batches)[0][:, 0]

    exact, rounded = (losses(precision).reshape(-1, 50).mean(axis=1) for precision in ("float32", "bfloat16"))

    assert exact[-1] < 2.4  # from 5.6
    np.testing.assert_allclose(rounded, exact, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.long
def test_an_expert_axis_changes_no_step_of_a_mixture():
    model = {"experts": 4, "shared_experts": 1, "kv_heads": 1, "balance_loss": 1, "router_z_loss": 0.1}
    history, state = train(program_for(model=model))

    split = program_for(
        {"expert": 2, "context": 2, "tensor": 2}, model=model | {"remat": "dots"}, accumulation=2
    )
    split_history, split_state = train(split)

    np.testing.assert_allclose(split_history, history, rtol=1e-5)
    # Adam's first moments are a weighted sum of the three steps' gradients.
    for found, expected in zip(
        *(jax.tree.leaves(one["optimizer"][1].mu) for one in (split_state, state)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("key", ["balance_loss", "router_z_loss"])
@pytest.mark.long
def test_a_router_loss_trains_the_router_and_is_not_in_the_reported_loss(key):
    model = {"experts": 4, "layers": 1, "remat": "full", "balance_loss": 0, "router_z_loss": 0, key: 1000}
    program = program_for({"expert": 2}, model=model)

    ((loss, gradient_norm),), _ = train(program, steps=1)

    assert loss == pytest.approx(np.log(259), abs=0.05)
    assert gradient_norm > 50


@pytest.mark.slow
def test_bfloat16_computes_nearly_the_same_and_keeps_float32_state(plain):
    history, state = train(program_for({"fsdp": 2, "tensor": 2}, precision="bfloat16"))

    np.testing.assert_allclose(history, plain, rtol=2e-2)
    assert not np.allclose(history, plain, rtol=1e-5)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state) if leaf.ndim} == {"float32"}


def test_weights_and_moments_are_created_sharded():
    state = program_for({"fsdp": 2, "context": 2, "tensor": 2}).create_state()
    matrices = [
        leaf for path, leaf in jax.tree.leaves_with_path(state) if leaf.ndim and path[-1].key != "scale"
    ]

    assert len(matrices) == 3 * 9
    assert all(shard.data.size * 8 == leaf.size for leaf in matrices for shard in leaf.addressable_shards)


@pytest.mark.slow
def test_adafactor_learns_with_a_small_state():
    program = program_for(
        {"fsdp": 4, "tensor": 2}, model={"dim": 256, "ffn_dim": 256}, optimizer={"name": "adafactor"}
    )
    history, state = train(program, steps=8)

    assert history[-1, 0] < history[0, 0] / 2
    assert sum(leaf.size for leaf in jax.tree.leaves(state["optimizer"])) < program.parameters / 20


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_weight_decay_spares_norm_scales(name):
    weights = {"gate": np.full(4, 2.0, "f"), "norm": {"scale": np.ones(4, "f")}}
    optimizer = build_optimizer(Optimizer(name=name, weight_decay=0.25))

    direction, _ = optimizer.update(jax.tree.map(np.zeros_like, weights), optimizer.init(weights), weights)

    assert (direction["gate"].tolist(), direction["norm"]["scale"].tolist()) == ([0.5] * 4, [0] * 4)


@pytest.mark.parametrize(("clip_norm", "kept"), [(1.0, [0.6, 0.8]), (None, [30, 40])])
def test_gradients_are_clipped_before_the_moments_see_them(clip_norm, kept):
    gradients = {"gate": np.array([30, 40], "f")}
    optimizer = build_optimizer(Optimizer(clip_norm=clip_norm, beta1=0))
    _, state = optimizer.update(gradients, optimizer.init(gradients), gradients)
    np.testing.assert_allclose(state[1].mu["gate"], kept, rtol=1e-6)


def test_the_rate_warms_up_then_follows_a_cosine():
    schedule = Optimizer(learning_rate=2, warmup_steps=10, final_fraction=0.1)
    rates = [Schedule.fitted(schedule, 100).rate_at(step) for step in (1, 10, 40, 55, 100)]
    assert rates == pytest.approx([0.2, 2, 0.2 + 1.8 * 0.75, 1.1, 0.2])


@settings(max_examples=30)
@given(
    st.permutations(range(8)),
    st.sampled_from(MESHES_OF_8),
    st.sampled_from([1, 2, 3, 6, 24]),
    st.sampled_from([1, 2, 4]),
)
def test_a_host_reads_exactly_the_lanes_of_its_rows_wherever_they_are(order, shape, lanes, host_devices):
    mesh = Mesh(np.array(jax.devices())[list(order)].reshape([shape.get(axis, 1) for axis in AXES]), AXES)
    sharding = NamedSharding(mesh, spec_of("batch", None))
    recipe = make_recipe(data={"lanes": lanes, "sequence_length": 1}, train={"batch_size": 24})
    lane_of_row = np.arange(24, dtype=np.int32)[:, None] // (24 // lanes)

    placed = BatchPlacement(recipe, sharding).place(HostBatch({"lane": lane_of_row}, {}))["lane"]

    np.testing.assert_array_equal(placed, lane_of_row)
    own = [shard for shard in placed.addressable_shards if shard.device.id < host_devices]
    needed = {int(lane) for shard in own for lane in np.ravel(shard.data)}
    assert lanes_for([shard.index[0] for shard in own], 24, lanes) == sorted(needed)
