"""Each task's loss and gradient, against its paper's formula on one unpacked text at a time."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from tests.support.corpus import make_recipe
from tests.support.meshes import mesh_of
from trainer.models.abstract_model import AbstractModel, shardings_of
from trainer.models.adapters import merged, trainable
from trainer.models.decoder import Variant
from trainer.tasks.encodings.examples import EXAMPLE_FIELDS
from trainer.tasks.objective import means
from trainer.training.placement import place_votes
from trainer.training.step import StepFunctions, Votes

pytestmark = pytest.mark.unit
VOCAB, LENGTH, BETA, RATE = 50, 12, 0.3, 0.01
MODEL = {"dim": 16, "layers": 1, "heads": 2, "ffn_dim": 16, "remat": "none"}
RL = {"reward_function": "a.py:f", "max_new_tokens": 8, "kl_weight": 0.2, "temperature": 0.8, "gamma": 0.9}
RL |= {"gae_lambda": 0.7, "value_weight": 0.5, "value_clip": 0.05, "clip": 0.1, "group_size": 2}
_chance = np.random.default_rng(0)
# Each is its ids and its prompt's length.
TEXTS = [(_chance.integers(VOCAB, size=size), 4) for size in (5, 12, 7, 6, 11, 5, 9, 6)]
REWARDS = _chance.normal(size=8).astype("f")


def program_for(task, mesh=(), accumulation=1, model=(), updates=1, rows=4, loss_type="sigmoid", **keys):
    recipe = make_recipe(
        task=task,
        model=MODEL | dict(model),
        data={"sequence_length": LENGTH * (2 if task == "sft" else 1)},
        train={"batch_size": rows, "precision": "float32", "accumulation": accumulation},
        optimizer={"beta1": 0, "clip_norm": None},  # Adam's first moment is then the gradient.
        dpo={"beta": BETA, "loss_type": loss_type},
        rl=RL | {"updates": updates},
        **keys,
    )
    return StepFunctions(recipe, VOCAB, mesh_of(**dict(mesh)))


def random_like(abstract, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.4, leaf.shape).astype("f"), abstract)


def batch_of(rows, length):
    fields = {name: np.zeros((len(rows), length), np.int32) for name in EXAMPLE_FIELDS}
    for row, numbers in enumerate(rows):
        start = 0
        for segment, (ids, prompt) in enumerate((TEXTS[number] for number in numbers), 1):
            place = np.arange(len(ids))
            values = ids, np.roll(ids, -1), segment, place, (prompt - 1 <= place) & (place < len(ids) - 1)
            for name, value in zip(EXAMPLE_FIELDS, values, strict=True):
                fields[name][row, start : start + len(ids)] = value
            start += len(ids)
    return fields


PACKED = batch_of([[0, 1], [2, 3], [], [4, 5]], 2 * LENGTH)
SAMPLED = batch_of([[number] for number in range(8)], LENGTH) | {"rewards": REWARDS[:, None]}


def step(program, batch, *, is_fresh=False):
    """The metrics, the last update's gradient, and the weights after it."""
    abstract = program.abstract_state
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract)
    state |= {name: random_like(abstract[name], len(name)) for name in abstract.keys() - {"optimizer"}}
    if is_fresh:
        state = program.create_state(
            {"weights": jax.device_put(state["weights"], shardings_of(abstract["weights"]))}
        )
    votes = place_votes(Votes(False, True), program.votes_sharding)
    state, metrics = jax.device_get(program.compile_train_step()(state, batch, np.float32(RATE), votes))
    return (
        {"loss": metrics["loss"], **means(metrics["task_metrics"])},
        state["optimizer"][1].mu,
        state["weights"],
    )


def start_of(program, name="weights"):
    return random_like(program.abstract_state[name], len(name))


def outputs(model, weights, temperature=1.0):
    """For each text: the log-probabilities of its answer's tokens, and the head's number at every token."""
    ids = np.stack([np.pad(text, (0, LENGTH - len(text))) for text, _ in TEXTS])
    decoder = model.bind(weights)
    hidden, _ = decoder(ids, np.ones_like(ids), np.tile(np.arange(LENGTH), (len(ids), 1)))
    heads = hidden @ weights["head"] if "head" in weights else hidden[..., 0]
    table = weights.get("unembedding", weights["embedding"].T)
    everything = jax.nn.log_softmax(hidden @ table[:, :VOCAB] / temperature)
    return [
        (everything[row, np.arange(prompt - 1, len(text) - 1), text[prompt:]], heads[row, : len(text)])
        for row, (text, prompt) in enumerate(TEXTS)
    ]


def assert_agrees(found, loss_of, weights):
    with jax.set_mesh(mesh_of()):
        loss, gradient = jax.jit(jax.value_and_grad(loss_of))(weights)
    assert found[0]["loss"] == pytest.approx(float(loss), rel=1e-4, abs=1e-6)
    assert_same(found[1], gradient)


def assert_same(found, expected):
    found, expected = flatten_dict(found), flatten_dict(expected)
    largest = max(np.abs(leaf).max() for leaf in expected.values())
    assert found.keys() == expected.keys()
    assert largest > 1e-3
    for path in expected:
        np.testing.assert_allclose(found[path], expected[path], atol=1e-4 * largest, err_msg=str(path))


def test_sft_is_the_mean_over_the_answers_tokens_packed_or_not_and_in_unequal_parts():
    program = program_for("sft")

    def loss_of(weights):
        return -jnp.concatenate([logs for logs, _ in outputs(program.model, weights)[:6]]).mean()

    unpacked = batch_of([*([number] for number in range(6)), [], []], 2 * LENGTH)
    for found in (step(program, PACKED), step(program_for("sft", {"fsdp": 2}, 4, rows=8), unpacked)):
        assert_agrees(found, loss_of, start_of(program))


def dpo_loss(model, weights, reference):
    pairs = zip(outputs(model, weights), outputs(model, reference), strict=True)
    gains = [new.sum() - old.sum() for (new, _), (old, _) in pairs]
    return sum(jnp.log1p(jnp.exp(-BETA * (gains[n] - gains[n + 1]))) for n in (0, 2, 4)) / 3


def test_dpo_follows_its_paper_and_starts_at_ln_2():
    program = program_for("dpo", {"context": 2, "tensor": 2}, accumulation=2)
    loss_of = functools.partial(dpo_loss, program.model, reference=start_of(program, "reference"))

    assert_agrees(step(program, PACKED), loss_of, start_of(program))
    assert step(program, PACKED, is_fresh=True)[0]["loss"] == pytest.approx(np.log(2), abs=1e-6)


def test_ipo_follows_its_paper_with_the_mean_over_each_answer():
    program = program_for("dpo", accumulation=2, loss_type="ipo")

    def loss_of(weights):
        reference = outputs(program.model, start_of(program, "reference"))
        pairs = zip(outputs(program.model, weights), reference, strict=True)
        gains = [(new - old).mean() for (new, _), (old, _) in pairs]
        return sum((gains[n] - gains[n + 1] - 1 / (2 * BETA)) ** 2 for n in (0, 2, 4)) / 3

    assert_agrees(step(program, PACKED), loss_of, start_of(program))


def test_lora_trains_only_its_adapters_which_act_as_if_merged_and_needs_no_copy_for_a_reference():
    program = program_for("dpo", lora={"rank": 2, "alpha": 3, "targets": ["key", "down"]})
    start, lora = start_of(program), program.model.variant.lora
    plain = AbstractModel(program.model.settings, VOCAB, Variant(), "float32", program.mesh)

    def loss_of(adapters):
        weights = merged(start, None)
        for part, name in (("attention", "key"), ("feed_forward", "down")):
            adapter = adapters["layers"][part][f"{name}_adapter"]
            weights["layers"][part][name] = weights["layers"][part][name] + 1.5 * adapter["a"] @ adapter["b"]
        return dpo_loss(plain, weights, merged(start, None))

    found = step(program, PACKED)

    assert_agrees(found, loss_of, trainable(start, lora))
    assert program.abstract_state.keys() == {"weights", "optimizer"}
    np.testing.assert_equal(merged(found[2], None), merged(start, None))
    with jax.set_mesh(program.mesh):
        once_merged = jax.jit(lambda own: dpo_loss(plain, merged(own, lora), merged(own, None)))(start)
    assert found[0]["loss"] == pytest.approx(float(once_merged), 1e-4)


def test_a_reward_model_follows_bradley_and_terry_with_several_pairs_in_a_row():
    program = program_for("reward", accumulation=2, model={"parallel_block": True, "kv_heads": 1})

    def margins(weights):
        scores = [heads[-1] for _, heads in outputs(program.model, weights)]
        return jnp.stack([scores[0] - scores[3], scores[5] - scores[7], scores[1] - scores[4]])

    found = step(program, batch_of([[0, 3, 5, 7], [], [1, 4], []], 2 * LENGTH))

    assert_agrees(found, lambda weights: jnp.log1p(jnp.exp(-margins(weights))).mean(), start_of(program))
    with jax.set_mesh(program.mesh):
        expected = np.asarray(jax.jit(margins)(start_of(program)))
    assert (found[0]["margin"], found[0]["accuracy"]) == pytest.approx(
        (expected.mean(), (expected > 0).mean()), 1e-4
    )


def surrogate(new, old, advantage):
    ratio = jnp.exp(new - old)
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.9, 1.1) * advantage)


def check_two_updates(task, loss_given, **keys):
    """The second is at other weights than sampled, and so is clipped."""
    program = program_for(task, **keys)
    with jax.set_mesh(program.mesh):
        old, reference = (
            jax.device_get(jax.jit(lambda w: outputs(program.model, w, 0.8))(start_of(program, name)))
            for name in ("weights", "reference")
        )
    loss_of = loss_given(program, old, [logs for logs, _ in reference])
    first = step(program, SAMPLED)
    assert_agrees(first, loss_of, start_of(program))

    second = step(program_for(task, {"fsdp": 2}, accumulation=2, updates=2, **keys), SAMPLED)

    assert second[0]["clipped"] > 0 == first[0]["clipped"]
    with jax.set_mesh(program.mesh):
        assert_same(second[1], jax.jit(jax.grad(loss_of))(first[2]))


def test_ppo_follows_its_paper():
    def loss_given(program, old, reference):
        advantages, returns = [], []
        for (logs, heads), theirs, score in zip(old, reference, REWARDS, strict=True):
            rewards, values = -0.2 * (logs - theirs), np.append(heads[3:-1], 0)
            rewards[-1] += score
            surprises = rewards + 0.9 * values[1:] - values[:-1]
            own = [
                sum((0.9 * 0.7) ** n * later for n, later in enumerate(surprises[t:]))
                for t in range(len(logs))
            ]
            advantages += own
            returns += list(own + values[:-1])
        whitened, returns = (
            (advantages - np.mean(advantages)) / (np.std(advantages) + 1e-4),
            np.array(returns),
        )

        def flat(found):
            return (
                jnp.concatenate(each)
                for each in ([logs for logs, _ in found], [heads[3:-1] for _, heads in found])
            )

        def loss_of(weights):
            (logs, values), (old_logs, old_values) = flat(outputs(program.model, weights, 0.8)), flat(old)
            near = old_values + jnp.clip(values - old_values, -0.05, 0.05)
            errors = jnp.maximum((values - returns) ** 2, (near - returns) ** 2) / 2
            return (0.5 * errors - surrogate(logs, old_logs, whitened)).mean()

        return loss_of

    check_two_updates("ppo", loss_given)


def test_grpo_follows_its_paper():
    groups = REWARDS.reshape(4, 2)
    advantages = list(
        itertools.chain(*((group - group.mean()) / (group.std(ddof=1) + 1e-4) for group in groups))
    )

    def loss_given(program, old, reference):
        def loss_of(weights):
            total = 0
            for row, (logs, _) in enumerate(outputs(program.model, weights, 0.8)):
                ratio = jnp.exp(reference[row]) / jnp.exp(logs)
                total += (
                    surrogate(logs, old[row][0], advantages[row]) - 0.2 * (ratio - jnp.log(ratio) - 1)
                ).mean()
            return -total / 8

        return loss_of

    check_two_updates("grpo", loss_given)
