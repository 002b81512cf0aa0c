"""A run keeps its last good checkpoint, and fails if its loss blew up and did not come back."""

import json
import math
import re
import shlex

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.corpus import make_recipe, write_small_recipe
from tests.support.training import train_here
from trainer.checkpoints.checkpoint import DataPosition, SavedRun
from trainer.spec.errors import FinalError
from trainer.training.divergence import MAX_BLOWN_UP_STEPS, LossMonitor

VOCABULARY, SAVE_EVERY = 32_000, 10
DOCS = {"builtin": "python-docs"}
ROLLOUTS = {"rl": {"reward_function": "own.py:reward", "max_new_tokens": 8}}
PRETRAIN = make_recipe()
curves = settings(max_examples=15, derandomize=True, deadline=None)
seeds = st.integers(0, 2**32).map(np.random.default_rng)


def saved_at(step, recipe, **histories):
    return SavedRun(step, recipe, DataPosition({}, None, {}), **json.loads(json.dumps(histories)))


def follow(recipe, losses, saved=None, restart_at=None):
    """Returns the watch, and at each step the verdict if the run had ended there."""
    first = saved.step + 1 if saved else 1
    watch, verdicts = LossMonitor(recipe, VOCABULARY, saved, [first - 1]), []
    for step, loss in enumerate(losses, first):
        watch.record(step, float(loss))
        verdicts.append(watch.has_diverged)
        assert watch.blown_up_steps < MAX_BLOWN_UP_STEPS
        if step % SAVE_EVERY == 0:
            watch.note_save(step, 1e-3)
        if step == restart_at:
            kept = [step, watch.good_step]
            watch = LossMonitor(recipe, VOCABULARY, saved_at(step, recipe, losses=watch.stored()), kept)
    return watch, verdicts


def learning(rng, steps=200, start=10.4, end=2.9, noise=0.02):
    level = end + (start - end) * np.exp(-np.arange(steps) / rng.uniform(5, 30))
    return level * rng.lognormal(0, noise, steps)


HEALTHY = {
    "pretrain": (PRETRAIN, learning),
    "harder text": (PRETRAIN, lambda rng: [*learning(rng, end=0.5), *learning(rng, start=6, end=4)]),
    "sft on single examples": (make_recipe(task="sft"), lambda rng: learning(rng, 200, 1.5, 0.01, 0.5)),
    "dpo": (make_recipe(task="dpo"), lambda rng: learning(rng, 200, 0.69, 1e-6, 0.8)),
    "reward": (make_recipe(task="reward"), lambda rng: learning(rng, 200, 0.69, 0.4, 0.7)),
    "ppo": (make_recipe(task="ppo", **ROLLOUTS), lambda rng: np.geomspace(0.01, 1e4, 200) * rng.random(200)),
    "grpo": (make_recipe(task="grpo", **ROLLOUTS), lambda rng: rng.standard_cauchy(200) * 0.01),
    "an own loss": (
        make_recipe(train={"loss": "own.py:term"}),
        lambda rng: learning(rng, 200, 300, -50, 0.3),
    ),
    "a mix that changes": (
        make_recipe([DOCS, {"files": "other.txt", "weight": {1: 0, 190: 9}}]),
        lambda rng: [*learning(rng, end=0.2), *learning(rng, start=15, end=10)],
    ),
}


@pytest.mark.parametrize("kind", HEALTHY)
@curves
@given(seeds)
def test_a_healthy_run_may_end_at_any_step_without_failing(kind, rng):
    recipe, draw = HEALTHY[kind]
    assert not any(follow(recipe, draw(rng))[1])


@curves
@given(seeds)
def test_a_branch_may_take_far_harder_data_but_not_blow_up_on_it(rng):
    parent = saved_at(200, PRETRAIN, losses=follow(PRETRAIN, learning(rng, end=0.2))[0].stored())
    branch, harder = make_recipe([{"files": "other.txt"}]), [0.2] * 20 + [*learning(rng, start=15, end=9)]

    assert not any(follow(branch, harder, parent)[1])
    assert follow(branch, [9] + [99.6] * 9, parent)[0].blown_up_steps
    assert follow(PRETRAIN, harder, parent)[0].blown_up_steps


@curves
@given(seeds, st.integers(1, 150), st.floats(7, 1e30))
def test_a_spike_that_passes_fails_nothing_and_the_good_checkpoint_moves_on(rng, length, height):
    losses = [*learning(rng), *[height] * length, *learning(rng, 300 - length + 1, start=3.5)]

    watch, verdicts = follow(PRETRAIN, losses)

    assert (verdicts[-1], watch.good_step) == (False, 500)


def test_a_blow_up_counts_until_the_loss_is_back_and_ends_the_run_early_if_it_stays_high():
    watch, verdicts = follow(PRETRAIN, [*[3.1] * 21, 77, 400, 300, *np.geomspace(300, 4.7, 50)])
    assert (verdicts[-1], watch.blown_up_steps) == (True, 0)
    assert watch.describe_rise() == "the loss rose from 3.1 to 300, and is still 4.7"

    for step in range(75, 77 + MAX_BLOWN_UP_STEPS):
        watch.record(step, 7.5)
    assert watch.blown_up_steps == MAX_BLOWN_UP_STEPS


@curves
@given(seeds, st.integers(21, 24))
def test_a_blow_up_after_a_change_of_the_optimizer_must_come_all_the_way_back(rng, restart):
    parent = saved_at(200, PRETRAIN, losses=follow(PRETRAIN, learning(rng, end=0.65))[0].stored())
    faster = make_recipe(optimizer={"learning_rate": 3})
    part_of_the_way = [0.65, 10.1, 7.6, 6.8, *np.geomspace(5.8, 2.8, 40)]

    assert follow(faster, part_of_the_way, parent, restart * SAVE_EVERY)[0].has_diverged
    assert not follow(faster, [*part_of_the_way, *learning(rng, start=2.8, end=0.6)], parent)[0].has_diverged
    assert not follow(PRETRAIN, part_of_the_way, parent)[0].has_diverged  # It could be harder text.


@pytest.mark.parametrize("kind", ["pretrain", "sft on single examples", "dpo", "reward"])
@curves
@given(seeds, st.integers(1, 200), st.integers(1, 30))
def test_a_blow_up_fast_or_slow_is_found_and_judged_the_same_after_a_restart(kind, rng, length, restart):
    recipe, draw = HEALTHY[kind]
    healthy = draw(rng)
    rise = np.geomspace(np.median(healthy[-20:]), 99.6, length + 1)[1:]
    losses = [*healthy, *rise, *99.6 * rng.lognormal(0, 0.3, 100)]

    watch, verdicts = follow(recipe, losses)
    restarted, verdicts_again = follow(recipe, losses, restart_at=restart * SAVE_EVERY)

    assert all(verdicts[-98:])
    assert watch.good_step >= 150
    assert losses[watch.good_step] <= max(healthy[-100:].max() * 1.3, np.median(healthy[-100:]) + 1.5)
    assert json.dumps([restarted.stored(), verdicts_again]) == json.dumps([watch.stored(), verdicts])


def test_a_run_of_an_earlier_release_is_judged_by_the_losses_that_it_kept_for_spikes():
    saved = saved_at(200, PRETRAIN, spikes={"recent": [[2.9, 1]] * 128, "skipped": 0, "in_a_row": 0})

    watch, verdicts = follow(PRETRAIN, [2.9, 4, 5, *[5.5] * 30, 7, 7, 7], saved)

    assert (watch.good_step, verdicts[-2:]) == (200, [False, True])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_small_recipe(tmp_path_factory.mktemp("divergence"))


def follow_hint(small, hint, *settings):
    """As `podctl resume` and `podctl branch` start the trainer."""
    verb, target, _, setting = shlex.split(re.search(r"podctl (.*)", hint)[1])
    if verb == "resume":
        return train_here(small, target, *settings, setting)
    parent = f"checkpoint.branch_from={small.parent}/{target.replace('@', '/')}"
    return train_here(small, f"{target}-branch", *settings, parent, setting)


@pytest.mark.slow
def test_five_saves_at_a_rate_of_3_fail_the_run_and_leave_the_checkpoint_from_before(small):
    rule = "checkpoint={every: 5, keep: 2}"
    before = train_here(small, "rate", rule)
    assert (before.error, before.steps) == (None, [15, 20])

    ruinous = rule, "train.steps=45", "optimizer.learning_rate=3"
    after = train_here(small, "rate", *ruinous)

    assert isinstance(after.error, FinalError)
    assert after.steps == [20, 40, 45]
    assert not after.of("finished", "step")
    assert "podctl branch rate@20 --set optimizer.learning_rate=0.0015\n" in after.error.hint
    assert train_here(small, "rate", *ruinous).error.with_hint == after.error.with_hint

    branch = follow_hint(small, after.error.hint, rule, "train.steps=45")
    assert branch.of("step", "loss")[21] == after.of("step", "loss")[21]
    assert branch.of("step", "loss")[45] < before.of("step", "loss")[20]
    assert branch.error is None

    parent = f"{small.parent}/rate/20"
    for _ in ("branch", "restart"):
        hint = train_here(small, "ruined", *ruinous, f"checkpoint.branch_from={parent}").error.hint
        assert f"from {parent}, which is kept" in hint
        assert "--set optimizer.learning_rate=0.0015\n" in hint


@pytest.mark.slow
def test_with_keep_1_the_step_before_a_nan_does_not_replace_the_last_good_one(small):
    rules = "checkpoint={every: 1, keep: 1}", "optimizer.schedule=constant"
    assert train_here(small, "nan", *rules, "train.steps=6").steps == [6]

    failed = train_here(small, "nan", *rules, "train.steps=9", "optimizer.learning_rate=1e30")

    assert "Training diverged at step 8" in failed.error.message
    assert failed.steps == [6, 7]
    assert math.isfinite(failed.of("step", "loss")[7])
    branch = follow_hint(small, failed.error.hint, *rules, "train.steps=9")
    assert (branch.error, list(branch.of("step", "loss")), branch.steps) == (None, [7, 8, 9], [9])
