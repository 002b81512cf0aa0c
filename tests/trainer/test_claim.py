import threading
import time

import pytest

from tests.support.buckets import BUCKET, Buckets
from trainer.spec.errors import FinalError, RequestError
from trainer.spec.storage import claim as claim_module
from trainer.spec.storage import lease
from trainer.spec.storage.claim import Claim, claim_if_free, owner_of
from trainer.spec.storage.store import open_store


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr(claim_module, "_SECONDS_BETWEEN_RENEWALS", 0.05)
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.05)
    with Buckets() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield open_store(f"gs://{BUCKET}/job" if request.param == "bucket" else str(tmp_path))


def take(store, run, resume="never", *, is_saved=False):
    claim = Claim(store, "DIR/job", run)
    claim.take(resume, lambda: is_saved, lambda _: None)
    return claim


def test_of_many_launches_at_once_one_gets_the_folder(store):
    winners, refusals, gate = [], [], threading.Barrier(6)

    def launch(run):
        gate.wait()
        try:
            winners.append((run, take(store, run)))
        except RequestError as refusal:
            refusals.append(refusal.message)

    threads = [threading.Thread(target=launch, args=(str(number),)) for number in range(6)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))

    ((run, claim),) = winners
    claim.settle()
    assert (owner_of(store), refusals) == (run, ["Another run of this name is using DIR/job."] * 5)


def test_a_name_is_free_again_once_its_run_has_ended_or_died_with_nothing_saved(store, monkeypatch):
    take(store, "failed").give_up()
    (killed := take(store, "killed")).settle()  # It renews no more.
    time.sleep(0.1)
    monkeypatch.setattr(claim_module, "_SECONDS_TO_LAPSE", 0.3)

    take(store, "next").settle()

    with pytest.raises(FinalError, match="taken over"):
        killed.check()


@pytest.mark.parametrize(
    ("owner", "run", "resume", "expected"),
    [
        ("a", "a", "always", "a"),
        ("a", "a", "if-saved", "a"),
        ("a", None, "always", "a"),
        (None, "a", "always", "a"),
        ("a", "b", "always", RequestError),
        ("a", "b", "if-saved", RequestError),
        (None, "b", "if-saved", RequestError),
        (None, None, "never", RequestError),
    ],
)
def test_only_its_own_run_goes_on_from_a_folders_checkpoints(store, owner, run, resume, expected):
    (earlier := take(store, owner)).settle()
    if expected is RequestError:
        with pytest.raises(RequestError, match="already holds the checkpoints"):
            take(store, run, resume, is_saved=True)
        earlier.check()
    else:
        take(store, run, resume, is_saved=True).check()
        assert owner_of(store) == expected
        with pytest.raises(FinalError, match="taken over"):
            earlier.check()


def test_a_released_folder_has_no_claim_and_goes_by_its_record(store):
    store.write("record/run.json", b'{"id": "a"}')
    store.write("10/commit_success.txt", b"")
    assert not claim_if_free(store, "b")
    with pytest.raises(RequestError):
        take(store, "b", "if-saved", is_saved=True)
    take(store, "a", "if-saved", is_saved=True).check()
