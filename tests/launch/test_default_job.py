import os

import pytest

from benchmarks.bigram import bigram_held_out_loss
from tests.support.cli import QUICK_COMPILE, ROOT


@pytest.mark.long
def test_the_default_job_beats_a_bigram_model(podctl):
    for name in QUICK_COMPILE:
        del podctl.variables[name]

    said = podctl("launch", "--pod", "local", ROOT / "recipes/llama.yml", "--name", "job")

    status = podctl.status("job")
    assert "hardware section: cpu" in said
    assert [(each["state"], each["step"]) for each in status["workers"]] == [
        ("succeeded", status["steps"])
    ] * 2
    assert (
        status["held_out_loss"] == podctl.metrics("job")[-1]["held_out_loss"] < bigram_held_out_loss() - 0.3
    )
    assert {"weights", "optimizer", "data", "recipe"} <= set(os.listdir(status["checkpoint"]))
