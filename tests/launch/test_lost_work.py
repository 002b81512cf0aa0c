"""No step that was trained is lost to the input, or to another run."""

import json
import shutil
import signal

import psutil
import pytest

from podctl.home import file_lock
from tests.support.cli import Podctl, wait_for, write
from tests.support.corpus import documents
from tests.support.hub import NAME, Hub
from tests.support.json_reference import undocumented
from tests.support.shards import encoded

pytestmark = pytest.mark.long


def test_a_bad_record_ends_the_run_with_its_last_step_saved_unless_it_lies_past_the_end(
    podctl, recipe, tmp_path
):
    texts = documents(3000)
    write(tmp_path, {"corpus.jsonl": encoded("corpus.jsonl", [*texts[:1499], {"text": 5}, *texts[1500:]])})
    options = ["--set", "data.shuffle=false", "--set", "data.lanes=1", "--set", "train.batch_size=32"]
    launch = ["launch", "--pod", "local:1", recipe, *options, "--max-restarts", 0]

    said = podctl.fails(1, *launch, "--name", "job", "--set", "train.steps=900")

    status = podctl.status("job")
    assert "corpus.jsonl:1500: 'text' is 5, not text" in said
    assert status["checkpoint_step"] == status["step"] > 10
    podctl(*launch, "--name", "short", "--set", f"train.steps={status['step']}")


def test_in_an_outage_all_hosts_save_and_a_stop_does_not_wait_for_its_end(podctl, recipe):
    files = {f"en/train-{n}.json.gz": encoded(".json.gz", documents(60, n)) for n in range(8)}
    options = ["--set", f"data.sources=[{{hf: {NAME}, config: en}}]", "--set", "train.steps=100000"]
    with Hub() as hub:
        hub.commit({**files, "en/validation-0.json.gz": files["en/train-0.json.gz"]})
        podctl.variables["HF_ENDPOINT"] = hub.url
        podctl("launch", "--pod", "local", recipe, "--name", "job", "--detach", *options)
        podctl.wait_for_status("job", lambda status: status["step"])

        def outage():
            hub.downloads.fault = lambda request: (503, {}, b"") if "train-5" in request.path else None
            return podctl.wait_for_status("job", lambda status: status["checkpoint_step"] == status["step"])

        first = outage()["step"]
        hub.downloads.fault = lambda _: None
        podctl.wait_for_status("job", lambda status: status["step"] > first + 5)
        hub.downloads.requests.clear()
        hub.downloads.fault = lambda _: (503, {}, b"")
        wait_for(lambda: len(hub.downloads.requests) > 6)
        podctl("stop", "job", "--timeout", 60)

    status = podctl.status("job")
    assert (status["state"], status["cause"], status["restarts"]) == ("stopped", None, 0)
    assert status["checkpoint_step"] == status["step"] > first
    assert [row["step"] for row in podctl.metrics("job")] == list(range(1, status["step"] + 1))


def test_a_rival_is_refused_and_a_resume_changes_nothing_or_says_that_it_goes_back(podctl, recipe, tmp_path):
    rival, folder = Podctl(tmp_path / "rival", {}), tmp_path / "storage/first"
    rival.variables = podctl.variables | {"PODCTL_HOME": str(rival.home)}
    rival.home.mkdir(parents=True)
    (rival.home / "cache").symlink_to(podctl.home / "cache")
    launch = ["launch", "--pod", "local:1", recipe, "--name", "first", "--storage", folder.parent]
    launch += ["--set", "checkpoint.every=10"]
    # It is paused after its checks. Until then the claim's lock keeps it from touching the folder.
    with file_lock(folder / "record/claim.json.lock"):
        rival(*launch, "--detach", "--set", "train.seed=1")
        (worker,) = rival.wait_for_status("first", lambda status: status["workers"][0]["pid"])["workers"]
        runner = psutil.Process(worker["pid"]).parent()
        paused = [runner, *runner.children(recursive=True)]
        for process in paused:
            process.send_signal(signal.SIGSTOP)
        shutil.rmtree(folder)
    podctl(*launch)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for process in reversed(paused):
        process.send_signal(signal.SIGCONT)

    assert "already holds the checkpoints" in rival.wait_until_ended("first")["cause"]
    assert "already holds the checkpoints" in rival.fails(2, "resume", "first")
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before

    record, status, rows = (
        (podctl.home / "runs/first/run.json").read_bytes(),
        podctl.status("first"),
        podctl.metrics("first"),
    )
    longer = ["resume", "first", "--set", "train.steps=30"]
    for step in ("10", "20"):
        (folder / step).rename(tmp_path / step)
    assert "holds no checkpoint to resume from" in podctl.fails(1, *longer, "--detach")
    assert ((podctl.home / "runs/first/run.json").read_bytes(), podctl.status("first")) == (record, status)

    (tmp_path / "10").rename(folder / "10")
    assert "first had saved step 20, but the newest checkpoint" in podctl(*longer)
    replaced = list(map(json.loads, podctl("metrics", "first", "--replaced").splitlines()))
    assert replaced == [row | {"attempt": 1} for row in rows[10:]]
    assert not undocumented(replaced[-1], "metrics")
    assert [row["step"] for row in podctl.metrics("first")] == list(range(1, 31))


def test_a_run_that_has_diverged_is_offered_no_plain_resume(podctl, recipe):
    settings = ["--set=checkpoint.every=1", "--set=optimizer.learning_rate=1e30", "--max-restarts=0"]

    said = podctl.fails(1, "launch", "--pod=local:1", recipe, "--name=job", *settings)

    assert podctl.status("job")["checkpoint_step"] == 1
    assert "Start it again at a lower rate" in said
    assert "podctl resume" not in said
