"""`podctl export --adapter`, from the shell."""

import numpy as np
import pytest

from tests.support.chats import chat
from tests.support.cli import write
from tests.support.exports import write_tokenizer
from tests.support.tasks import as_lines

pytestmark = [pytest.mark.slow, pytest.mark.long]
RECIPE = """\
task: sft
model: {from: base}
lora: {rank: 2}
data: {sequence_length: 32, lanes: 1, sources: [{files: chats.jsonl}]}
train: {steps: 1, batch_size: 2, precision: float32}
optimizer: {learning_rate: 3e-2, warmup_steps: 0}
"""


def test_a_lora_run_gives_peft_the_same_adapter_from_this_machine_and_from_a_pod(podctl, peer, tmp_path):
    base = write_tokenizer(peer.make(tmp_path / "base", vocab_size=262))
    write(tmp_path, {"own.yml": RECIPE, "chats.jsonl": as_lines([{"messages": chat("Why?", "So.")}] * 4)})
    podctl("launch", "own.yml", "--pod", "local:1", "--name", "job")

    assert f"(PEFT adapter for {base})" in podctl("export", "job", "here", "--adapter")
    podctl("export", "job", tmp_path / "there", "--adapter", "--pod", "local:1")

    here, there = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("here", "there")
    )
    assert here == there
    podctl("export", "job", "whole")
    adapted, whole, before = (peer.logits(tmp_path / name, [range(30)]) for name in ("here", "whole", "base"))
    np.testing.assert_allclose(adapted, whole, atol=1e-3)
    assert np.abs(adapted - before).max() > 0.02
    assert "it is not a run" in podctl.fails(2, "export", base, "other", "--adapter")
