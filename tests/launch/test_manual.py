"""The manual's commands that need no cloud, as they stand there. Only long runs are cut short."""

import copy
import gzip
import json
import shutil
import sys

import pytest

from tests.support.cli import ROOT, write
from tests.support.corpus import documents
from tests.support.pages import block_in, commands_in, commands_under, opening_commands

pytestmark = pytest.mark.slow
SHORT = ["--set", "train={steps: 2, batch_size: 4}", "--set", "data={held_out: null, shuffle_window: 8}"]


def follow(podctl, commands, shortened=SHORT):
    return [podctl(*words, *(shortened if words[0] in ("launch", "sweep") else ())) for words in commands]


@pytest.mark.long
def test_the_rehearsal(podctl):
    follow(
        podctl,
        opening_commands("first-run.md") + commands_under("first-run.md", "Look at the run"),
        SHORT[2:],
    )

    assert len(podctl.losses("trial")) == 30
    # What the first attempt finds in the cache depends on the tests that ran before this one.
    resumed = podctl("logs", "trial").rpartition("[1] resuming after step 20")[2]
    assert "[1] 2 of 2 programs came from the compile cache" in resumed
    assert "trial" in (podctl.folder / "trial.html").read_text()


@pytest.fixture
def own_chats(podctl):
    """The README's recipe, and chats like the one that the manual shows."""
    chat = block_in("docs/first-run.md", "json")
    chats = "".join(chat.replace("2", str(n)).replace("be 5", f"be {n + 3}") for n in range(100))
    write(podctl.folder, {"tune.yml": block_in("README.md", "yaml"), "chats.jsonl": chats})


TWO_STEPS = ["--set", "train.steps=2", "--set", "data.sequence_length=64", "--set", "data.held_out.batches=1"]


@pytest.mark.long
@pytest.mark.usefixtures("own_chats")
def test_tuning_smollm2_on_your_own_chats_sweeping_its_rate_and_exporting_it(podctl):
    headings = ("Tune a model on your chats", "Sweep the learning rate", "Export the best model")
    commands = [words for heading in headings for words in commands_under("first-run.md", heading)]

    previewed, _, answer, _, compared, _ = follow(podctl, commands, TWO_STEPS)

    assert "⟦Arr, that be" in " ".join(previewed.split())
    assert answer.strip()
    assert "optimizer.learning_rate" in compared
    slow, fast = (trial["held_out_loss"] for trial in podctl.json("compare", "lr", "--json"))
    assert fast < slow
    assert json.loads((podctl.folder / "my-model/config.json").read_text())["num_hidden_layers"] == 30


@pytest.mark.long
@pytest.mark.usefixtures("own_chats")
def test_the_steps_for_a_free_host_with_a_cpu_in_place_of_its_tpu(podctl):
    (training,) = commands_in((ROOT / "docs/first-run.md").read_text(), "python -m trainer")
    trainer = copy.copy(podctl)
    trainer.command = [sys.executable, "-m", "trainer"]

    trainer(*(word.replace("tpu", "cpu") for word in training), *TWO_STEPS)
    follow(podctl, commands_under("first-run.md", "On one free host"))

    assert (podctl.folder / "my-model/config.json").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("pods.md", "[1] Linux"),
        ("recipes.md", "Probably fits"),
        ("data.md", "none would end a run"),
        ("experiments.md", "its queue is empty"),
        ("post-training.md", "preferences succeeded"),
        ("own-code.md", "succeeded at step 2"),
        ("troubleshooting.md", "login"),
    ],
)
def test_the_commands_that_open_a_page(podctl, page, expected):
    shutil.copytree(ROOT / "recipes", podctl.folder / "recipes")

    assert expected in "".join(follow(podctl, opening_commands(page)))


@pytest.mark.long
def test_launching_watching_stopping_and_resuming(podctl):
    follow(
        podctl, opening_commands("running.md") + commands_under("running.md", "Stop and resume"), SHORT[2:]
    )

    assert len(podctl.losses("demo")) == 30


@pytest.mark.long
def test_the_readmes_first_command_and_the_trainer_alone(podctl):
    shutil.copytree(ROOT / "recipes", podctl.folder / "recipes")

    (launched,) = follow(podctl, commands_in((ROOT / "README.md").read_text())[:1])
    podctl.command = [sys.executable, "-m", "trainer"]
    (words,) = commands_in((ROOT / "docs/own-code.md").read_text(), "python -m trainer")
    podctl(*words, *SHORT)

    assert "succeeded at step 2" in launched
    assert (podctl.folder / "checkpoints/llama/2").is_dir()


@pytest.mark.long
def test_the_walk_from_pretraining_to_ppo(podctl):
    follow(podctl, commands_under("post-training.md", "From pre-training to PPO"))

    assert podctl.status("loud")["task_metrics"]["reward"] != 0  # as an untrained head would give


def test_the_tools(podctl, tmux):
    shutil.copytree(ROOT / "recipes", podctl.folder / "recipes")
    write(podctl.folder, {"train.py": "print(6 * 7)", "requirements.txt": ""})
    program = [
        word.replace("my-v6e", "local") for word in commands_under("own-code.md", "Your own program")[0]
    ]
    commands = [*opening_commands("shells.md"), *commands_under("shells.md", "Commands"), program]
    (podctl.folder / ".gitignore").write_text("state/\n")

    *_, hello, kernel, answer = follow(podctl, commands, ())

    assert (podctl.folder / "copies/worker-1/llama.yml").read_text() == (
        ROOT / "recipes/llama.yml"
    ).read_text()
    assert "[1] hello from 1" in hello
    assert "[1] 42" in answer
    assert kernel.startswith("--- workers 0-1 ---")


@pytest.mark.long
def test_the_data_examples(podctl):
    records = "".join(json.dumps({"text": text, "lang": "no"}) + "\n" for text in documents(9))
    write(
        podctl.folder,
        {"dump/a.jsonl.gz": gzip.compress(records.encode()), "notes.txt": "\n".join(documents(99))},
    )
    sections = [
        ("data.md", "When data is slow"),
        ("data.md", "Chats"),
        ("recipes.md", "Overrides"),
    ]

    prepared, marked, launched = follow(podctl, [commands_under(*section)[0] for section in sections])

    assert "9 documents" in prepared
    assert "⟦" in marked
    assert "succeeded" in launched
