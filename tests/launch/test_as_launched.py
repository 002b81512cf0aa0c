"""A run is what was launched: its files, the weights that it waits for, and what a refusal or a look leaves.

Most of these runs wait in the queue behind the program `gate`, and so never train.
"""

import json
import shutil
import string
import sys
from pathlib import Path

import pytest

from podctl.runs.records.record import find_run
from tests.support.buckets import BUCKET, Buckets
from tests.support.chaos import saved_weights
from tests.support.cli import QUICK_COMPILE, ROOT, wait_for, write
from tests.support.cloud import ZONE
from tests.support.queue import Programs

pytestmark = pytest.mark.slow

TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
PRIVATE_KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nAAAA\n-----END OPENSSH PRIVATE KEY-----\n"
RECIPE = """\
task: grpo
model: {dim: 16, layers: 1, heads: 2, kv_heads: 1, ffn_dim: 32, remat: none}
tokenizer: words
chat_template: chat.jinja
data: {sequence_length: 16, lanes: 1, sources: [{files: "prompts/*"}]}
rl: {reward_function: "reward.py:reward", group_size: 2, max_new_tokens: 2}
train: {steps: 2, batch_size: 2, precision: float32}
optimizer: {schedule: constant, warmup_steps: 0}
"""


def reward_of(value):
    return f"def reward(completions):\n    return [{value}] * len(completions)\n"


def write_project(folder):
    letters = {letter: index for index, letter in enumerate(["<s>", "</s>", *string.printable])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": letters[token], "content": token, **flags} for token in ("<s>", "</s>")],
        "model": {"type": "BPE", "vocab": letters, "merges": []},
    }
    files = {
        "own.yml": RECIPE,
        "words/tokenizer.json": json.dumps(tokenizer),
        "words/tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
        "chat.jinja": TEMPLATE,
        "reward.py": reward_of(10),
        "prompts/a.jsonl": "".join(f'{{"prompt": "say {number}"}}\n' for number in range(20)),
    }
    write(folder, files)
    return files


@pytest.fixture
def succeeds(podctl, in_process):
    podctl.variables["PODCTL_POD"] = "local:1"

    def run(*arguments):
        status, output, notes = in_process(*arguments)
        assert status == 0, output + notes
        return " ".join((output + notes).split())

    return run


@pytest.fixture
def gate(podctl, in_process, succeeds):
    programs = Programs(podctl, in_process)
    programs.launch("gate", waits=True, is_queued=False)
    return programs


def staged_files(podctl, run):
    """The user's files as the worker has them for the run's latest attempt."""
    (root,) = podctl.folder.glob(f"**/.podctl/bundles/{find_run(run).latest.bundle}/staged")
    folder = Path(f"{root}{podctl.folder}")
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_a_resume_deploys_the_launched_files_and_only_what_it_newly_names_from_today(
    podctl, succeeds, refusal, gate
):
    launched = write_project(podctl.folder)
    del launched["own.yml"]
    write(podctl.folder, {"prompts/key.txt": PRIVATE_KEY, "prompts/prod.env": "TOKEN=secret\n"})
    said = succeeds("launch", "own.yml", "--name=job", "--storage=store", "--queue")
    succeeds("stop", "job")
    assert staged_files(podctl, "job") == launched
    assert "key.txt holds secrets" in said

    shutil.rmtree(podctl.folder / "store")  # as if the pod were lost before its first upload
    shutil.rmtree(podctl.folder / "words")
    edits = {"reward.py": reward_of(-1000), "chat.jinja": "edited", "prompts/b.jsonl": '{"prompt": "new"}\n'}
    write(podctl.folder, edits | {"other.py": reward_of(7)})
    said = succeeds("resume", "job", "--queue")
    succeeds("stop", "job")

    assert staged_files(podctl, "job") == launched
    for difference in (
        "reward.py was edited",
        "chat.jinja was edited",
        "tokenizer.json is not",
        "b.jsonl is new",
    ):
        assert difference in said
    assert "key.txt" not in said

    succeeds("resume", "job", "--queue", "--set=rl.reward_function=other.py:reward")
    assert staged_files(podctl, "job") == launched | {"other.py": reward_of(7)}


def test_a_bundle_that_only_the_pods_disk_has_is_fetched_from_there(
    podctl, cloud, cache, in_process, succeeds
):
    cloud.python, cloud.worker_variables = sys.executable, {"PODCTL_CACHE": cache}
    podctl.variables |= {"PODCTL_POD": "tpu", "CLOUDSDK_CONFIG": str(cloud.gcloud)}
    succeeds("pod", "create", "tpu", "--accelerator=v4-8", f"--zone={ZONE}")
    Programs(podctl, in_process).launch("gate", waits=True, is_queued=False)
    launched = write_project(podctl.folder)
    succeeds("launch", "own.yml", "--name=job", "--platform=cpu", "--queue")
    wait_for(lambda: list(podctl.folder.glob("**/job/record/bundles/*.zip")))
    succeeds("stop", "job")
    shutil.rmtree(podctl.home / "runs/job/bundles")  # Earlier releases kept none on this machine.
    write(podctl.folder, {"reward.py": reward_of(-1000)})

    assert "reward.py was edited" in succeeds("resume", "job", "--queue")
    assert staged_files(podctl, "job")["reward.py"] == launched["reward.py"]


def test_a_run_that_starts_from_another_takes_that_ones_tokenizer_and_template(
    podctl, recipe, succeeds, gate
):
    launched = write_project(podctl.folder)
    succeeds("launch", "own.yml", "--name=base", "--queue")
    shutil.rmtree(podctl.folder / "words")
    write(podctl.folder, {"chat.jinja": "edited"})

    succeeds("launch", recipe, "--name=heir", "--set=model={from: 'run:base'}", *sizes(), "--queue")
    succeeds("launch", "own.yml", "--name=named", "--set=model.from=run:base", "--queue")

    for name in ("words/tokenizer.json", "words/tokenizer_config.json", "chat.jinja"):
        assert staged_files(podctl, "heir")[name] == launched[name]
    assert staged_files(podctl, "named")["chat.jinja"] == "edited"


def sizes():
    return [f"--set=model.{size}" for size in ("dim=16", "layers=1", "heads=2", "kv_heads=1", "ffn_dim=32")]


def test_a_run_waits_for_a_live_origin_on_its_pod_and_does_not_start_unless_that_succeeds(
    podctl, recipe, succeeds, in_process, refusal, gate
):
    succeeds("launch", recipe, "--name=base", "--queue")
    heir = ["launch", recipe, "--name=heir", "--set=model.from=run:base"]
    assert "add --queue --pod local:1" in refusal(*heir)
    assert "run:base@STEP" in refusal(*heir, "--queue", "--pod=local:2")
    assert "there is no checkpoint" in refusal(*heir[:3], "--set=model.from=run:base@5", "--queue")

    succeeds("sweep", recipe, "--name=trial", heir[3], "--seeds=2", "--detach")

    queue = {row["run"]: row["after"] for row in json.loads(in_process("queue", "--json")[1])}
    assert queue == {"gate": None, "base": None, "trial-1": "base", "trial-2": "base"}
    succeeds("stop", "base")
    assert "trial-1 waits to start from base" in refusal("rm", "base", "--yes")
    gate.let_go("gate")
    assert not podctl.wait_until_ended("trial-2")["has_started"]
    assert "starts from base, which has not finished" in refusal("resume", "trial-1")


def state_of(podctl):
    """All that a user could notice: the records, the pods' settings, and the storage."""
    paths = [*podctl.home.glob("runs/*/run.json"), *podctl.home.glob("runs/*/hooks.json")]
    paths += [*podctl.home.glob("runs/*/bundles/*"), *podctl.home.glob("pods/*/pod.json")]
    paths += podctl.folder.glob("**/.pins/*/*")
    return {path: path.read_bytes() for path in paths}


def test_what_only_the_trainer_could_refuse_is_refused_before_the_start_and_changes_nothing(
    podctl, recipe, succeeds, refusal, gate
):
    write_project(podctl.folder)
    write(podctl.folder, {"taken/config.json": "{}"})
    succeeds("launch", "own.yml", "--name=base", "--queue")
    succeeds("launch", "own.yml", "--name=job", "--queue")
    succeeds("stop", "job")
    before, options = state_of(podctl), ["--queue", "--notify=true"]
    launch = ["launch", "own.yml", "--name=new", "--storage=elsewhere", "--set=model.from=run:base", *options]

    assert "no record passes the filter" in refusal(
        "launch", recipe, "--set=data.sources.0.where=len(text) > 999", "--storage=elsewhere", *options
    )
    assert "has no function 'prize'" in refusal(*launch, "--set=rl.reward_function=reward.py:prize")
    assert "already holds a model" in refusal("resume", "job", "--set=export=taken", *options)
    assert "is for Cloud TPU pods" in refusal("watch", "base", "--notify=true", "--recreate", "--detach")

    assert state_of(podctl) == before


def test_a_name_whose_checkpoints_are_in_the_bucket_is_refused_before_the_start(
    podctl, recipe, succeeds, refusal
):
    with Buckets() as store:
        podctl.variables["STORAGE_EMULATOR_HOST"] = store.url
        store.put("runs/old/100/commit_success.txt", b"")

        error = refusal("launch", recipe, "--name=old", f"--storage=gs://{BUCKET}/runs", "--detach")

    assert "already holds the checkpoints" in error
    assert not list(podctl.home.glob("runs/*"))


def test_a_look_at_a_copy_leaves_the_run_in_its_own_folder(podctl, recipe, succeeds, gate):
    original, copy, spare = (podctl.folder / name / "job" for name in ("store", "copy", "spare"))
    succeeds("launch", recipe, "--name=job", "--storage=store", "--queue")
    succeeds("stop", "job")
    wait_for(lambda: not any("trainer.uploader" in line for line in podctl.command_lines()))
    write(original, {"5/_CHECKPOINT_METADATA": "{}"})
    for folder in (copy, spare):
        shutil.copytree(original, folder)
    before = state_of(podctl)

    for command in ("status", "logs", "metrics", "checkpoints"):
        succeeds(command, copy)
    succeeds("rm", spare, "--checkpoints", "--yes")

    assert state_of(podctl) == before
    assert [(folder / "5").exists() for folder in (original, copy, spare)] == [True, True, False]
    succeeds("rm", "job", "--checkpoints", "--yes")
    assert [(folder / "5").exists() for folder in (original, copy)] == [False, True]


def test_a_copy_that_is_the_first_that_a_machine_sees_of_a_run_is_not_taken_for_the_original(
    podctl, recipe, succeeds, gate
):
    original, copy = (podctl.folder / name / "job" for name in ("store", "copy"))
    succeeds("launch", recipe, "--name=job", "--storage=store", "--queue")
    succeeds("stop", "job")
    succeeds("rm", "job", "--yes")
    shutil.copytree(original, copy)

    succeeds("status", copy)
    succeeds("rm", "job", "--checkpoints", "--yes")

    assert [(folder / "record/run.json").exists() for folder in (original, copy)] == [False, True]


@pytest.mark.long
def test_resume_and_export_use_the_launched_files_and_a_branch_takes_todays(podctl, succeeds):
    launched = write_project(podctl.folder)
    succeeds("launch", "own.yml", "--name=job", "--storage=store", "--set=accelerator=v3-8")
    edits = {
        "reward.py": reward_of(-1000),
        "chat.jinja": f"!{TEMPLATE}",
        "prompts/b.jsonl": '{"prompt": "b"}\n',
    }
    write(podctl.folder, edits | {"words/tokenizer_config.json": "{}"})
    (podctl.folder / "prompts/a.jsonl").unlink()

    succeeds("resume", "job", "--set=train.steps=3")
    branched = succeeds("branch", "job", "--name=edited", "--set=train.steps=4")
    tokenizer = {name: text for name, text in launched.items() if name.startswith("words/")}
    assert staged_files(podctl, "edited") == edits | tokenizer
    assert "starts at its beginning" in branched
    shutil.rmtree(podctl.folder / "words")
    rewards = [row["reward"] for run in ("job", "edited") for row in podctl.metrics(run)]
    shutil.rmtree(podctl.home / "runs")
    succeeds("export", "store/job", "out")

    assert rewards == [10, 10, 10, -1000]
    assert "no hardware section" not in branched
    assert (podctl.folder / "out/chat_template.jinja").read_text() == TEMPLATE
    exported = json.loads((podctl.folder / "out/tokenizer.json").read_text())
    assert exported["model"]["vocab"] == json.loads(launched["words/tokenizer.json"])["model"]["vocab"]


@pytest.mark.long
def test_a_run_starts_from_the_final_weights_though_it_is_moved_ahead_and_the_pod_is_preempted(
    podctl, cloud, cache, recipe, in_process
):
    cloud.python, cloud.worker_variables = sys.executable, {"PODCTL_CACHE": cache, **QUICK_COMPILE}
    podctl.variables["PODCTL_POD"], store = "tpu", podctl.folder / "store"
    podctl("pod", "create", "tpu", "--accelerator=v4-16", f"--zone={ZONE}", "--spot")
    launch = ["launch", recipe, "--platform=cpu", f"--storage={store}", "--queue"]
    Programs(podctl, in_process).launch("gate", f"--storage={store}", waits=True, is_queued=False)
    podctl(*launch, "--name=base", "--set=checkpoint.every=5")
    unchanging = ["--set=optimizer.learning_rate=1e-30", "--set=train.steps=1"]
    podctl(*launch, "--name=heir", "--set=model.from=run:base", *unchanging)
    podctl("queue", "move", "heir", 1)
    write(podctl.folder, {"corpus.jsonl": "edited"})

    cloud.preempt(*cloud.live_nodes())
    podctl("watch", "heir")

    assert saved_weights(store / "heir/1") == saved_weights(store / "base/20")


@pytest.mark.long
def test_a_mistake_in_a_layer_is_refused_before_a_detached_run_exists(podctl, recipe, succeeds, refusal):
    shutil.copy(ROOT / "recipes/examples/layer.py", podctl.folder)

    error = refusal(
        "launch", recipe, "--set=model={layer: 'layer.py:Layer', options: {gatd: true}}", "--detach"
    )

    assert "gatd" in error
    assert not list(podctl.home.glob("runs/*"))
