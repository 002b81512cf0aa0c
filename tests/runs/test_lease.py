"""Two watchers never both act, whether they share a machine or only the run's folder."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.supervisor.lease import Lease, LeaseLost
from tests.support.buckets import BUCKET, Buckets
from trainer.spec.storage.record_folder import LEASE


@pytest.fixture(params=["folder", "bucket"])
def place(request, tmp_path, monkeypatch):
    with Buckets() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield str(tmp_path / "job") if request.param == "folder" else f"gs://{BUCKET}/job"


@pytest.fixture
def lease_on(tmp_path, monkeypatch):
    def make(machine):
        monkeypatch.setenv("PODCTL_HOME", str(tmp_path / machine))
        run = Run(name="job", id="1", attempts=[])
        run.folder.mkdir(parents=True, exist_ok=True)
        # Each machine has a folder of its own, whichever is in the environment later.
        return Lease(type("Elsewhere", (), {"folder": run.folder, "key": run.key}))

    return make


def test_of_many_that_ask_at_once_one_gets_it_and_another_once_that_lets_go(place, lease_on):
    leases = [lease_on(machine) for machine in "aabcdd"]
    together = threading.Barrier(len(leases))

    def take(lease):
        folder = RunFolder(place)
        together.wait()
        return lease.take(folder)

    with ThreadPoolExecutor(len(leases)) as pool:
        taken = list(pool.map(take, leases))
    assert sum(taken) == 1
    leases.pop(taken.index(True)).release()
    assert [lease.take(RunFolder(place)) for lease in leases] == [True, False, False, False, False]
    leases[0].release()


def test_one_that_slept_through_its_lease_finds_that_out_before_it_acts(place, lease_on, monkeypatch):
    sleeper, other, folder = lease_on("a"), lease_on("b"), RunFolder(place)
    assert sleeper.take(folder)
    assert not other.take(folder)

    later = json.loads(folder.store.read(LEASE))["time"] + 60
    monkeypatch.setattr("time.time", lambda: later)

    assert other.take(folder)
    with pytest.raises(LeaseLost):
        sleeper.check()
    sleeper.release()
    assert not lease_on("c").take(folder)
    other.release()
