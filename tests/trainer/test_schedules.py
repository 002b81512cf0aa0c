import itertools
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podctl.runs.jobs.catalog import TrainerJob
from podctl.runs.records.record import Attempt
from podctl.runs.records.snapshot import Snapshot
from trainer.spec.recipe.step import Optimizer
from trainer.training.schedule import Schedule

pytestmark = pytest.mark.unit

STEPS = 50
WSD = {"num_training_steps": STEPS, "num_decay_steps": 20}


def rates(**settings):
    schedule = Schedule.fitted(Optimizer(learning_rate=3e-4, **settings), STEPS)
    return [schedule.rate_at(step) for step in range(1, STEPS + 1)]


@pytest.mark.not_unit
@pytest.mark.parametrize("warmup", [0, 7])
@pytest.mark.parametrize(
    ("ours", "function", "theirs"),
    [
        ({"schedule": "constant"}, "get_constant_schedule_with_warmup", {}),
        (
            {"schedule": "linear", "final_fraction": 0},
            "get_linear_schedule_with_warmup",
            {"num_training_steps": STEPS},
        ),
        (
            {"schedule": "linear"},
            "get_polynomial_decay_schedule_with_warmup",
            {"num_training_steps": STEPS, "lr_end": 3e-5},
        ),
        (
            {},
            "get_cosine_with_min_lr_schedule_with_warmup",
            {"num_training_steps": STEPS, "min_lr_rate": 0.1},
        ),
        ({"schedule": "wsd", "decay_steps": 20, "final_fraction": 0}, "get_wsd_schedule", WSD),
        *(
            (
                {"schedule": "wsd", "decay_steps": 20, "decay_type": kind},
                "get_wsd_schedule",
                WSD | {"min_lr_ratio": 0.1, "decay_type": kind},
            )
            for kind in ("cosine", "linear", "1-sqrt")
        ),
    ],
)
def test_the_rate_of_step_n_is_transformers_at_its_n(peer, warmup, ours, function, theirs):
    expected = peer("schedule", function, 3e-4, STEPS, theirs | {"num_warmup_steps": warmup})

    assert rates(warmup_steps=warmup, **ours) == pytest.approx(expected[1:], rel=1e-9, abs=1e-15)


def test_the_cosine_is_the_released_one_to_the_bit():
    released = [3e-4 * step / 7 for step in range(1, 8)]
    released += [
        3e-4 * (0.1 + (1 - 0.1) * ((1 + math.cos(math.pi * (step - 7) / 43)) / 2)) for step in range(8, 51)
    ]

    assert rates(warmup_steps=7) == released


@pytest.mark.parametrize(
    ("settings", "asked", "length", "warmup", "decay"),
    [
        ({}, 5000, None, 100, 0),
        ({"max_warmup_steps": 2000}, 5000, None, 500, 0),
        ({"schedule": "wsd"}, 2000, 200, 20, 20),
        ({"warmup_steps": 25}, 30, None, 25, 0),
        ({"warmup_steps": 100}, 30, None, 3, 0),
        ({"warmup_steps": 20}, 10**6, 200, 20, 0),
        ({"warmup_steps": 100, "schedule": "wsd", "decay_steps": 1000}, 2000, 40, 4, 20),
        ({"schedule": "wsd", "decay_steps": 30}, 30, None, 0, 30),
    ],
)
def test_the_warm_up_and_the_decay_fit_the_real_length(settings, asked, length, warmup, decay):
    schedule = Schedule.fitted(Optimizer(**settings), asked, length)

    assert (schedule.warmup_steps, schedule.decay_steps) == (warmup, decay)


def test_data_that_outlasts_its_estimate_is_still_learned():
    schedule = Schedule.fitted(Optimizer(learning_rate=1, final_fraction=0), 1000, 100, is_estimate=True)

    assert schedule.rate_at(100) == schedule.rate_at(130) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("latest", "steps", "eta_seconds"),
    [
        ({}, 2000, None),
        ({"start": {"steps": 13}, "step": {"step": 3}}, 13, 20),
        ({"start": {"steps": 13}, "step": {"step": 15}}, 15, 0),
        ({"start": {"steps": 13}, "step": {"step": 12}, "finished": {"step": 12}}, 12, 0),
    ],
)
def test_status_tells_the_real_length(latest, steps, eta_seconds):
    settings = {"train": {"steps": 2000}}
    attempt = Attempt(
        number=1, pod="lab", workers=1, platform=None, cpu_devices=1, settings=settings, started=0
    )
    states = {0: {"latest": latest, "pace": 2}}

    figures = TrainerJob().figures(attempt, states, Snapshot.blank("run", "lab", 2000), goodput=None)

    assert (figures["steps"], figures.get("eta_seconds")) == (steps, eta_seconds)


schedules = st.builds(
    Schedule.fitted,
    st.builds(
        Optimizer,
        schedule=st.sampled_from(["cosine", "linear", "wsd", "constant"]),
        decay_steps=st.none() | st.integers(0, 20),
        decay_type=st.sampled_from(["cosine", "linear", "1-sqrt"]),
        final_fraction=st.sampled_from([0, 0.1, 0.9]),
    ),
    st.integers(30, 60),
)


@given(schedules, schedules, st.integers(6, 29))
def test_after_its_warm_up_a_changed_schedule_never_rises_and_survives_its_storage(old, new, step):
    changed = new.continuing_from(old, step)

    later = [old.rate_at(step), *map(changed.rate_at, range(step + 1, new.steps + 1))]
    assert all(0 <= after <= before * (1 + 1e-9) for before, after in itertools.pairwise(later))
    assert Schedule.from_stored(json.loads(json.dumps(changed.stored()))) == changed
