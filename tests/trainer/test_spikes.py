import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.support.steps import program_for, uneven_rows
from trainer.spec.recipe.step import Spikes
from trainer.training.placement import place_votes
from trainer.training.spikes import SpikeGuard
from trainer.training.step import Votes


def skips(guard, steps):
    found = []
    for step in steps:
        found.append(not (np.array(step) <= guard.limits).all())
        guard.record(*step, was_skipped=found[-1])
    return np.flatnonzero(found).tolist()


CALM = [(2.9, 0.9), (3.1, 1.1)] * 4  # Each has a standard deviation of 0.1.


def test_a_spike_is_six_deviations_above_the_mean_and_hides_no_later_one():
    guard = SpikeGuard(Spikes(window=16))
    assert skips(guard, CALM) == []
    assert guard.limits == pytest.approx([3.6, 1.6])
    assert skips(guard, [(3, 1e6), (3, 1), (3, 5), (9, 1), (np.nan, 1), (0.1, 0.1)]) == [0, 2, 3, 4]
    assert (guard.skipped, guard.in_a_row) == (4, 0)


def test_nothing_finite_is_skipped_until_half_the_window_is_known_or_while_all_steps_are_equal():
    assert skips(SpikeGuard(Spikes(window=16)), [*CALM[:6], (3, np.inf), (99, 99)]) == [6]
    assert skips(SpikeGuard(Spikes(window=4)), [(0, 0)] * 9 + [(1, 1)]) == []


@pytest.mark.parametrize(("spikes", "most"), [(Spikes(), 13), (Spikes(deviations=1.2, window=16), 20)])
def test_a_lasting_rise_is_soon_trained_on(spikes, most):
    skipped = skips(SpikeGuard(spikes), CALM * 16 + [(60, 1), (60.2, 1.2)] * 50)
    assert skipped[:8] == list(range(128, 136))
    assert len(skipped) <= most


@pytest.mark.slow
def test_a_skipped_step_changes_no_weight_and_no_moment():
    program = program_for({"fsdp": 2}, skip_spikes=True, model={"layers": 1})
    step, state = program.compile_train_step(), program.create_state()
    given = jax.device_put(uneven_rows(), program.batch_sharding), np.float32(1e-3)
    votes = place_votes(Votes(False, True), program.votes_sharding)

    for limits, is_skipped in (([99, 99], False), ([5, 99], True), ([99, 0.01], True)):
        before = jax.tree.map(np.array, state)
        state, metrics = step(state, *given, votes, np.float32(limits))

        unchanged = jax.tree.leaves(jax.tree.map(np.array_equal, before, state))
        assert {bool(metrics["was_skipped"]), *unchanged} == {is_skipped}


@pytest.mark.slow
@pytest.mark.long
def test_a_resume_skips_the_very_steps_that_an_unbroken_run_does(recipe):
    """The loss is NaN in some batches, and the limits are tight enough to catch others."""
    (recipe.parent / "own.py").write_text(
        "import jax.numpy as jnp\n"
        "def poison(o): return o.log_z * jnp.where(o.batch['inputs'][0, 3] % 8 == 0, jnp.nan, 0)"
    )
    keys = [
        "train={loss: 'own.py:poison', skip_spikes: {deviations: 2, window: 6}}",
        "optimizer={name: muon, schedule: constant}",
    ]

    def steps_of(name, steps, *options):
        settings = [f"--set={each}" for each in (*keys, f"train.steps={steps}")]
        command = [
            sys.executable,
            "-m",
            "trainer",
            recipe,
            f"--name={name}",
            f"--events={name}",
            *settings,
            *options,
        ]
        subprocess.run(command, cwd=recipe.parent, check=True)
        events = map(json.loads, (recipe.parent / name).read_text().splitlines())
        return [
            (each["loss"], each["gradient_norm"], each["skipped_steps"])
            for each in events
            if each["event"] == "step"
        ]

    whole = steps_of("whole", 40)
    steps_of("parts", 20)

    assert steps_of("parts", 40, "--resume") == whole
    assert 0 < sum(norm is None for _, norm, _ in whole) < whole[-1][2]
    assert 0 < whole[19][2] < whole[-1][2] < 30
