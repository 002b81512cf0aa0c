import math

import pytest

from trainer.spec.recipe.step import Optimizer
from trainer.training.optimizer import learning_rate_at

STEPS = 50
WSD = {"num_training_steps": STEPS, "num_decay_steps": 20}


def rates(**settings):
    optimizer = Optimizer(learning_rate=3e-4, **settings)
    return [learning_rate_at(step, optimizer, STEPS) for step in range(1, STEPS + 1)]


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
