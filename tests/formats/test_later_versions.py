"""A small file that a later podctl wrote is never taken over, replaced or misread."""

import contextlib
import json

import pytest

from podctl.remote.worker.agent.attempts import evict
from podctl.remote.worker.agent.housekeeping import claimed_by, remove_run
from podctl.remote.worker.protocol import state
from podctl.remote.worker.protocol.errors import Refusal
from podctl.remote.worker.system import disk
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.supervisor.lease import Lease
from tests.support.cli import write
from trainer.spec.errors import FinalError, RequestError
from trainer.spec.storage.claim import Claim, claim_for, owner_of
from trainer.spec.storage.pins import Pin, pins_on
from trainer.spec.storage.queue_entries import QueueEntry, entry_name, read_entries
from trainer.spec.storage.record_folder import CLAIM, LEASE, worker_name
from trainer.spec.storage.store import open_store
from trainer.uploader import record
from trainer.weights.export_folder import MARKER, ExportFolder

# By version 1's rules, a lease or a claim with these fields is free.
LATER = json.dumps({"version": 2, "run": "1", "id": "1", "holder": None, "time": 0.0, "rank": 1.0}).encode()
NEWER = "was written by a newer podctl"


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path))


def test_a_lease_is_not_taken(podctl, store, tmp_path):
    store.write(LEASE, LATER)
    run = Run(name="job", id="1", attempts=[])
    run.folder.mkdir(parents=True)

    with pytest.raises(FinalError, match=f"lease.json {NEWER}") as refusal:
        (lease := Lease(run)).take(RunFolder(str(tmp_path)))
    lease.release()

    assert (refusal.value.hint, store.read(LEASE)) == ("Upgrade podctl.", LATER)


def test_a_claim_is_not_taken_and_stops_the_saves_of_the_trainer_that_had_it(store, tmp_path):
    claim = Claim(store, "DIR/job", "1")

    def take():
        claim.take("never", lambda: False, pytest.fail)

    take()
    store.write(CLAIM, LATER)
    claim.give_up()

    for action in (claim.check, take, lambda: claim_for(store, "1"), lambda: owner_of(store)):
        with pytest.raises(FinalError, match=NEWER):
            action()
    with pytest.raises(Refusal, match=NEWER):
        claimed_by(str(tmp_path / CLAIM))
    assert store.read(CLAIM) == LATER


def test_a_queue_entry_is_named_and_kept_and_hides_no_other(store):
    state, warnings = {"verdict": None, "rank": 2.0}, []
    store.write(entry_name("pod", "later"), LATER)
    QueueEntry(store, "pod", "other", "2").update(state)

    with pytest.raises(FinalError, match=NEWER):
        QueueEntry(store, "pod", "later", "1").update(state)

    assert read_entries(store, "pod", warnings.append) == {"other": ("2", 2.0)}
    assert warnings == [f"warning: The queue entry .queues/pod/later.json {NEWER}. Upgrade podctl."]


def test_a_pin_still_keeps_its_checkpoint(store, tmp_path):
    pin = Pin(str(tmp_path / "job"), 10, "branch")
    store.write(pin.name, LATER)

    with pytest.raises(FinalError, match=NEWER):
        pins_on(pin.place)


def test_an_unfinished_export_is_left_as_it_is(store, tmp_path):
    store.write(f"out/{MARKER}", LATER)

    with pytest.raises(RequestError, match=NEWER), ExportFolder(str(tmp_path / "out"), {}, {}, {}):
        pass

    assert store.read(f"out/{MARKER}") == LATER


def test_a_worker_neither_evicts_nor_removes_a_run_with_a_later_state(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "root", lambda: tmp_path)
    write(tmp_path, {"runs/job-1/attempt-1/worker-0/state.json": LATER})

    with pytest.raises(Refusal, match="newer podctl"):
        evict("job-1/attempt-1/worker-0")
    with pytest.raises(Refusal, match="newer podctl"):
        remove_run("job-1", is_dry=False)

    assert (tmp_path / "runs/job-1/attempt-1/worker-0/state.json").read_bytes() == LATER


def test_the_uploader_does_not_replace_a_later_state(store, tmp_path):
    attempt = write(tmp_path / "attempt-1/worker-0", {"state.json": json.dumps({"version": state.VERSION})})
    store.write(name := worker_name(1, 0, "state.json"), LATER)

    with contextlib.suppress(FinalError):
        record.complete_record(store, attempt)

    assert store.read(name) == LATER
    assert record._STATE_VERSION == state.VERSION
