"""The manual's commands that need no cloud, as they stand there. Only long runs are cut short."""

import copy
import gzip
import json
import shutil
import sys

import pytest

from tests.support.cli import ROOT, write
from tests.support.corpus import documents
from tests.support.pages import commands_in, commands_under

pytestmark = pytest.mark.slow
SHORT = ["--set", "train={steps: 2, batch_size: 4}", "--set", "data={held_out: null, shuffle_window: 8}"]


def follow(podctl, commands, shortened=SHORT):
    return [podctl(*words, *(shortened if words[0] == "launch" else ())) for words in commands]


@pytest.mark.long
def test_the_rehearsal(podctl):
    follow(podctl, commands_under("first-pod.md", "Rehearse"), SHORT[2:])

    assert len(podctl.losses("trial")) == 30
    # What the first attempt finds in the cache depends on the tests that ran before this one.
    resumed = podctl("logs", "trial").rpartition("[1] resuming after step 20")[2]
    assert "[1] 2 of 2 programs came from the compile cache" in resumed
    assert json.loads((podctl.folder / "trial-model/config.json").read_text())["model_type"] == "llama"


@pytest.mark.long
def test_the_readmes_first_command_and_the_trainer_alone(podctl):
    shutil.copytree(ROOT / "recipes", podctl.folder / "recipes")

    (launched,) = follow(podctl, commands_in((ROOT / "README.md").read_text())[:1])
    podctl.command = [sys.executable, "-m", "trainer"]
    (words,) = commands_in((ROOT / "docs/trainer.md").read_text(), "python -m trainer")
    podctl(*words, *SHORT)

    assert "succeeded at step 2" in launched
    assert (podctl.folder / "checkpoints/llama/2").is_dir()


def test_the_readmes_tools(podctl, tmux):
    """Those that name no pod take the last one. `bench` has a test of its own."""
    podctl("exec", "--pod", "local", "--", "true")
    in_project = copy.copy(podctl)
    in_project.folder = write(podctl.folder / "project", {"train.py": "print(6 * 7)", "requirements.txt": ""})
    shown = commands_in((ROOT / "README.md").read_text())

    said = follow(in_project, shown[shown.index(["attach"]) : shown.index(["bench"])], ())

    assert "[1] 42" in said[3]
    assert list(podctl.home.glob("pods/*/worker-1/code/train.py"))


@pytest.mark.long
def test_the_walk_from_pretraining_to_ppo(podctl):
    follow(podctl, commands_under("post-training.md", "A walk through it"))

    assert podctl.status("loud")["task_metrics"]["reward"] != 0  # as an untrained head would give


def test_the_tools(podctl, tmux):
    shutil.copytree(ROOT / "recipes", podctl.folder / "recipes")
    commands = commands_under("coming-from.md", "Try it with no pod")

    *_, hello, kernel = follow(podctl, commands + commands_under("tools.md", "`exec -- CMD`"), ())

    assert (podctl.folder / "copies/worker-1/llama.yml").read_text() == (
        ROOT / "recipes/llama.yml"
    ).read_text()
    assert "[1] hello from 1" in hello
    assert kernel.startswith("--- workers 0-1 ---")


@pytest.mark.long
def test_the_data_examples(podctl):
    records = "".join(json.dumps({"text": text, "lang": "no"}) + "\n" for text in documents(9))
    write(
        podctl.folder,
        {"dump/a.jsonl.gz": gzip.compress(records.encode()), "notes.txt": "\n".join(documents(99))},
    )
    sections = [
        ("data-commands.md", "`data prepare SOURCE OUT`"),
        ("post-training.md", "Data"),
        ("recipes.md", "Layers"),
    ]

    prepared, marked, launched = follow(podctl, [commands_under(*section)[0] for section in sections])

    assert "9 documents" in prepared
    assert "⟦" in marked
    assert "succeeded" in launched
