import json
import os
import subprocess
import sys

import pytest

from tests.support.cli import ROOT, processes_under
from tests.support.corpus import documents
from tests.support.shards import encoded
from tests.support.hub import NAME, Hub

pytestmark = pytest.mark.slow
TOKEN = "hf_notARealToken"
SOURCE = f"hf: {NAME}, config: en"


def test_each_host_streams_its_share_of_a_gated_data_set_at_a_pinned_commit(podctl, recipe):
    texts = [documents(50, seed) for seed in range(8)]
    files = {f"en/train-{n}.json.gz": encoded(".json.gz", texts[n]) for n in range(8)}
    sources = ["--set", f"data.sources=[{{{SOURCE}}}]", "--set", "data.epochs=1", "--set", "train.steps=5000"]
    held_out = ["--set", f"data.held_out.sources=[{{{SOURCE}, split: validation}}]"]
    with Hub(TOKEN) as hub:
        hub.commit({**files, "en/validation-0.json.gz": encoded(".json.gz", documents(30, 99))})
        podctl.variables |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN}
        podctl("launch", "--pod", "local", recipe, "--name", "job", "--detach", *sources, *held_out)
        podctl.wait_for_status("job", lambda status: all(worker["pid"] for worker in status["workers"]))
        assert not any(TOKEN in " ".join(process.cmdline()) for process in processes_under(podctl.folder))
        podctl.wait_for_status(
            "job", lambda status: status["workers"][0]["phase"] == "compiling" or status["step"]
        )
        hub.commit({name: encoded(name, ["other"]) for name in files})
        status = podctl.wait_until_ended("job")

    assert status["state"] == "succeeded"
    assert status["held_out_loss"] < 3
    trained = sum(row["tokens"] for row in podctl.metrics("job"))
    assert trained == sum(len(text.encode()) + 1 for file in texts for text in file)
    assert {name: hub.bytes_served[name] for name in files} == {name: len(files[name]) for name in files}
    stored = [os.path.join(root, name) for root, _, names in os.walk(podctl.home) for name in names]
    assert subprocess.run(["grep", "-l", TOKEN, *filter(os.path.isfile, stored)]).returncode == 1


LIST_AND_READ = """
import sys, json
from tests.support.corpus import make_pipeline, texts_until_empty
from trainer.spec.errors import UserError
for source in json.loads(sys.argv[1]):
    try:
        batches = make_pipeline([source], epochs=1, lanes=4).training_batches(range(4))
        print(len(set(texts_until_empty(batches))))
    except UserError as error:
        print(error.exit_status, error.message.replace("\\n", " "), error.hint)
"""


def test_parquet_on_the_hub_is_read_and_each_wrong_name_is_explained(tmp_path):
    """In a child process, because the Hub's address is fixed when its libraries are imported."""
    right = {"hf": NAME, "config": "en"}
    wrong = [{"hf": "demo/gone"}, {"config": "no"}, {"split": "valid"}, {"revision": "v9"}, {"text": "body"}]
    with Hub() as hub:
        hub.commit(
            {f"en/{split}-0.parquet": encoded(".parquet", documents(90)) for split in ("train", "validation")}
        )
        lines = subprocess.check_output(
            [sys.executable, "-c", LIST_AND_READ, json.dumps([right, *(right | change for change in wrong)])],
            cwd=ROOT,
            env=os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)},
            text=True,
        ).splitlines()

    expected = [
        "90",
        "HF_TOKEN",
        "Available: ['en']",
        "Did you mean 'validation'?",
        "no revision 'v9'",
        "are text",
    ]
    assert all(part in line for part, line in zip(expected, lines, strict=True)), lines
