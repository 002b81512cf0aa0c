import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding

from tests.support.corpus import make_recipe
from trainer.data.batch import HostBatch
from trainer.optimizer import build_optimizer, learning_rate_at
from trainer.placement import BatchPlacement, lanes_for, place_votes
from trainer.sharding import build_mesh, spec_of
from trainer.spec.recipe import Optimizer
from trainer.step import Program, Votes


def uneven_rows():
    """Rows of very different fill, one of them all padding."""
    tokens = np.random.default_rng(0).integers(259, size=(16, 17), dtype=np.int32)
    positions = np.tile(np.arange(16, dtype=np.int32), (16, 1))
    segments = (positions < np.arange(16)[:, None]).astype(np.int32)
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "segments": segments, "positions": positions}


def program_for(mesh=(1, 1, 1), *, model=(), optimizer=(), **train):
    train = {"batch_size": 16, "precision": "float32", **train}
    recipe = make_recipe(model=model, data={"sequence_length": 16}, train=train, optimizer=dict(optimizer))
    shape = dict(zip(("data", "fsdp", "tensor"), mesh, strict=True))
    return Program(recipe, 259, build_mesh(shape, jax.devices()[: math.prod(mesh)]))


def train(program, steps=3):
    step, state = program.compile_train_step(), program.create_state()
    batch = jax.device_put(uneven_rows(), program.batch_sharding)
    history = []
    for _ in range(steps):
        state, metrics = step(
            state, batch, np.float32(3e-3), place_votes(Votes(False, True), program.votes_sharding)
        )
        history.append((metrics["loss"], metrics["gradient_norm"]))
    return np.array(history), state


@pytest.fixture(scope="module")
def plain():
    return train(program_for(model={"remat": "none"}))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"mesh": (2, 2, 2), "accumulation": 2},
        {"mesh": (1, 8, 1), "model": {"remat": "dots"}},
        {"accumulation": 4},
    ],
    ids=str,
)
def test_mesh_remat_and_accumulation_change_no_loss_or_gradient(plain, options):
    np.testing.assert_allclose(train(program_for(**options))[0], plain, rtol=1e-5)


@pytest.mark.slow
def test_bfloat16_computes_nearly_the_same_and_keeps_float32_state(plain):
    history, state = train(program_for((1, 2, 2), precision="bfloat16"))

    np.testing.assert_allclose(history, plain, rtol=2e-2)
    assert not np.allclose(history, plain, rtol=1e-5)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state) if leaf.ndim} == {"float32"}


def test_weights_and_moments_are_created_sharded():
    state = program_for((1, 4, 2)).create_state()
    matrices = [
        leaf for path, leaf in jax.tree.leaves_with_path(state) if leaf.ndim and path[-1].key != "scale"
    ]

    assert len(matrices) == 3 * 9
    assert all(shard.data.size * 8 == leaf.size for leaf in matrices for shard in leaf.addressable_shards)


@pytest.mark.slow
def test_adafactor_learns_with_a_small_state():
    program = program_for((1, 4, 2), model={"dim": 256, "ffn_dim": 256}, optimizer={"name": "adafactor"})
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
    rates = [learning_rate_at(step, schedule, steps=100) for step in (1, 10, 40, 55, 100)]
    assert rates == pytest.approx([0.2, 2, 0.2 + 1.8 * 0.75, 1.1, 0.2])


@settings(max_examples=30)
@given(
    st.permutations(range(8)),
    st.sampled_from([(8, 1, 1), (2, 2, 2), (1, 2, 4), (1, 1, 8)]),
    st.sampled_from([1, 2, 3, 6, 24]),
    st.sampled_from([1, 2, 4]),
)
def test_a_host_reads_exactly_the_lanes_of_its_rows_wherever_they_are(order, shape, lanes, host_devices):
    mesh = Mesh(np.array(jax.devices())[list(order)].reshape(shape), ("data", "fsdp", "tensor"))
    sharding = NamedSharding(mesh, spec_of("batch", None))
    recipe = make_recipe(data={"lanes": lanes, "sequence_length": 1}, train={"batch_size": 24})
    lane_of_row = np.arange(24, dtype=np.int32)[:, None] // (24 // lanes)

    placed = BatchPlacement(recipe, sharding).place(HostBatch({"lane": lane_of_row}, {}))["lane"]

    np.testing.assert_array_equal(placed, lane_of_row)
    own = [shard for shard in placed.addressable_shards if shard.device.id < host_devices]
    needed = {int(lane) for shard in own for lane in np.ravel(shard.data)}
    assert lanes_for([shard.index[0] for shard in own], 24, lanes) == sorted(needed)
