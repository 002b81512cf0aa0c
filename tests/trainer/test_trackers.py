"""TensorBoard's files, and the real Weights & Biases client against a server on loopback."""

import gzip
import json
import os
import struct
import subprocess
import sys

import google_crc32c
import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from tests.support.corpus import make_recipe
from tests.support.web import WebServer, as_json
from trainer.spec.events import EventWriter


def upload(tmp_path, tracking, **variables):
    """A run that went back from step 3 to step 1."""
    settings = make_recipe(checkpoint={"dir": str(tmp_path)}, tracking=tracking).to_settings()
    for folder in ("record", "bundle"):
        (tmp_path / folder).mkdir()
    for name, content in {"recipe.json": settings, "state.json": {}, "record/run.json": {"id": "1"}}.items():
        (tmp_path / name).write_text(json.dumps(content))
    events = EventWriter(tmp_path / "events.jsonl")
    for start, last in ((0, 3), (1, 4)):
        events.emit("start", step=start)
        for step in range(start + 1, last + 1):
            events.emit("step", step=step, loss=8 / 2**step)
    flags = ["--name=job", "--id=1", "--attempt=1", "--worker=0", "--bundle=bundle"]
    command = [sys.executable, "-m", "trainer.uploader", *flags]
    environment = {**os.environ, "HOME": str(tmp_path), **variables}
    done = subprocess.run(command, cwd=tmp_path, env=environment, input="", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def records(content):
    """TFRecord framing: a length and the data, each followed by its masked checksum."""
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        for part, stored in (
            (content[:8], content[8:12]),
            (content[12 : 12 + size], content[12 + size :][:4]),
        ):
            crc = google_crc32c.value(part)
            assert stored == struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
        yield Event.FromString(content[12 : 12 + size])
        content = content[16 + size :]


def test_tensorboard_gets_each_step_and_is_told_to_drop_those_that_were_done_again(tmp_path):
    upload(tmp_path, {})

    (file,) = (tmp_path / "job/tensorboard").iterdir()
    header, *events = records(file.read_bytes())
    assert header.file_version == "brain.Event:2"
    assert [event.step for event in events if event.session_log.status == SessionLog.START] == [1, 2]
    values = [
        (event.step, value.tag, value.simple_value) for event in events for value in event.summary.value
    ]
    assert values == [(step, "loss", 8 / 2**step) for step in (1, 2, 3, 2, 3, 4)]


class WeightsAndBiases(WebServer):
    def __init__(self):
        super().__init__()
        self.history, self.runs = [], []

    def answer(self, request):
        if request.command == "PUT":
            return 200, {}, b""
        is_packed = request.headers.get("Content-Encoding") == "gzip"
        body = json.loads(gzip.decompress(request.body) if is_packed else request.body or "{}")
        if request.path.endswith("file_stream"):
            lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.history += map(json.loads, lines)
            return as_json({})
        if "createRunFiles" in body.get("query", ""):
            files = [{"name": name, "uploadUrl": f"{self.url}/files"} for name in body["variables"]["files"]]
            return as_json({"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}})
        if "upsertBucket" not in body.get("query", ""):
            return as_json({"data": {}})
        self.runs.append(given := body["variables"])
        project = {"id": "p", "name": "demo", "entity": {"id": "e", "name": "team"}}
        run = {
            "id": "r",
            "name": given["name"],
            "displayName": "job",
            "project": project,
            "historyLineCount": 0,
        }
        return as_json({"data": {"upsertBucket": {"bucket": run, "inserted": True}}})


@pytest.mark.slow
def test_weights_and_biases_gets_each_step_once(tmp_path):
    with WeightsAndBiases() as server:
        tracking = {"tensorboard": False, "wandb": {"project": "demo"}}
        upload(tmp_path, tracking, WANDB_BASE_URL=server.url, WANDB_API_KEY="5" * 40)

    assert [(row["step"], row["loss"]) for row in server.history] == [(1, 4), (2, 2), (3, 1), (4, 0.5)]
    assert (server.runs[0]["project"], server.runs[0]["name"]) == ("demo", "job-1")
    assert not (tmp_path / "job/tensorboard").exists()
