"""A lease never has two holders, and two watchers never both act, on one machine or on several."""

import contextlib
import random
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.supervisor.lease import Lease, LeaseLost
from tests.support.buckets import BUCKET, Buckets
from trainer.spec.errors import TransientError
from trainer.spec.storage import lease as lease_module
from trainer.spec.storage.lease import LeaseFile
from trainer.spec.storage.store import Folder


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

    for clock in (time.time, time.monotonic):
        monkeypatch.setattr(time, clock.__name__, lambda clock=clock: clock() + 60)

    assert other.take(folder)
    with pytest.raises(LeaseLost):
        sleeper.check()
    sleeper.release()
    assert not lease_on("c").take(folder)
    other.release()


class FlakyFolder(Folder):
    """A write may be lost on its way to the storage, or its answer on the way back."""

    def __init__(self, path, choose_fault):
        super().__init__(path)
        self._choose_fault = choose_fault

    def swap(self, name, expected, content):
        fault = self._choose_fault()
        is_written = fault != "request" and super().swap(name, expected, content)
        if fault:
            raise TransientError(f"The {fault} was lost.")
        return is_written


def lease_file(store):
    """The test renews it, in place of its thread."""
    return LeaseFile(store, "lease", secrets.token_bytes, renew_every=1e6, lapse_after=45)


@pytest.mark.parametrize("seed", range(10))
def test_no_two_ever_believe_that_they_hold_one_lease(seed, tmp_path, monkeypatch):
    rng, clock = random.Random(seed), SimpleNamespace(now=0.0)
    clock.time = clock.monotonic = lambda: clock.now
    monkeypatch.setattr(lease_module, "time", clock)
    store = FlakyFolder(tmp_path, lambda: rng.choice([None] * 8 + ["request", "answer"]))
    leases, holders, free_when_read = [lease_file(store) for _ in range(3)], set(), {}

    def holds(lease):
        with contextlib.suppress(TransientError):
            return lease.renew(unless_within=25)
        return False

    for _ in range(400):
        lease, action = rng.choice(leases), rng.choice(["read", "read", "take", "sleep", "release", "check"])
        if action == "read":
            free_when_read[lease] = lease.read() in (None, b"free") or lease.has_lapsed()
        elif action == "take" and free_when_read.pop(lease, False):
            with contextlib.suppress(TransientError):
                lease.take()
        elif action == "sleep":
            clock.now += rng.choice([1, 20, 50])
        elif action == "release":
            lease.release(rng.choice([None, b"free"]))
        elif action == "check":
            believers = [lease for lease in leases if holds(lease)]
            assert len(believers) <= 1
            holders.update(believers)

    for lease in leases:
        lease.release(None)
    assert len(holders) > 1


def test_a_holder_outlasts_a_lost_answer_and_never_disturbs_its_successor(tmp_path):
    faults = [None, "answer"]
    store = FlakyFolder(tmp_path, lambda: faults.pop(0) if faults else None)
    lease = lease_file(store)
    assert lease.take()
    with pytest.raises(TransientError):
        lease.renew()
    assert lease.renew()

    store.write("lease", b"the successor's")

    assert not lease.renew()
    lease.release(None)
    assert store.read("lease") == b"the successor's"
