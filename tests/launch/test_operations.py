"""The one entry point of the trainer's operations, and the checks that a launch makes from this machine."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from podctl.runs.jobs import trainer_checks
from tests.support.corpus import make_recipe
from trainer.spec import operations
from trainer.spec.errors import RequestError
from trainer.spec.operations import REQUEST_VARIABLE, OperationDied, reply_in, request
from trainer.spec.storage.store import BucketDescription


def perform(asked):
    """Return the reply, and what the process imported."""
    command = [sys.executable, "-X", "importtime", "-m", "trainer.operations"]
    variables = os.environ | {REQUEST_VARIABLE: asked.encode({})}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    return reply_in(json.loads(done.stdout.splitlines()[-1]), done.returncode), done.stderr


def test_a_resume_finds_its_checkpoint_without_the_slow_libraries(tmp_path):
    for step in ("3", "7"):
        (tmp_path / step).mkdir()
    (tmp_path / "3/_CHECKPOINT_METADATA").write_text("{}")

    reply, imported = perform(request(operations.newest_checkpoint, place=str(tmp_path)))

    assert reply == [3, None]
    assert not {"pydantic", "jax"} & set(imported.split())


def test_an_error_keeps_its_kind_and_a_death_names_its_signal(tmp_path):
    with pytest.raises(RequestError, match="tokenizer"):
        perform(request(operations.vocabulary_size, tokenizer=str(tmp_path / "tokenizer.json")))
    for status in (-9, 137):
        with pytest.raises(OperationDied, match="killed by SIGKILL"):
            reply_in({"note": "not a reply"}, status)


def test_a_bucket_is_described_once_for_all_of_its_checks(monkeypatch):
    opened, description = [], BucketDescription(["europe-west4"], "region", "STANDARD", 0)

    def open_bucket(url):
        opened.append(url)
        return SimpleNamespace(describe=lambda: description)

    monkeypatch.setattr(trainer_checks, "open_bucket", open_bucket)

    (warning,) = trainer_checks.check_buckets("gs://far/runs", make_recipe(), None, "us-central2-b")

    assert "gs://far is in europe-west4, and the pod is in us-central2" in warning
    assert opened == ["gs://far"]
