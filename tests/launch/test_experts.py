import re

import pytest

from tests.support.cli import ROOT
from tests.support.json_reference import undocumented

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_the_moe_recipe_learns_with_pallas_and_with_experts_on_different_workers(podctl):
    settings = [
        "model={attention: pallas, remat: none}",
        "train={steps: 30, batch_size: 4}",
        "data.held_out=null",
        "optimizer.warmup_steps=5",
    ]
    options = [word for setting in settings for word in ("--set", setting)]

    said = podctl("launch", "--pod", "local:2", ROOT / "recipes/moe.yml", "--name", "job", *options)

    logs, metrics = podctl("logs", "job"), podctl.metrics("job")
    assert "hardware section: cpu" in said
    assert sorted(re.findall(r"worker (\d) holds experts (.*)", logs)) == [("0", "0, 1"), ("1", "2, 3")]
    assert (
        logs.count("attention: pallas (interpreted)")
        == logs.count("kernel matches the reference implementation")
        == 2
    )
    assert metrics[0]["loss"] > 5.4 > 3.6 > metrics[-1]["loss"]
    assert not undocumented(metrics[-1], "metrics")
    for row in metrics:
        assert (sum(row["expert_load"]), row["dropped_tokens"]) == (pytest.approx(1, abs=1e-5), 0)
        assert 1 <= row["expert_load_max"] <= 2
