"""Every stored file appears whole, and its reader checks its version."""

import json

import pytest

from podctl.home import DamagedFile
from podctl.remote.worker.system import disk, machine, pod_queue
from podctl.stored import Stored
from trainer.spec.errors import FinalError, WorkError
from trainer.spec.storage.pins import Pin, pins_on
from trainer.spec.storage.store import open_store
from trainer.spec.stored import atomic_file

pytestmark = pytest.mark.unit

LATER = b'{"version": 99}'


class Note(Stored):
    VERSION = 4
    RELEASED = (2,)


def decode(version):
    return Note.decode(json.dumps({"version": version}).encode(), "note.json")


def test_only_the_current_version_and_released_ones_open():
    assert decode(2) == decode(4) == Note()
    with pytest.raises(
        DamagedFile, match=r"note\.json has format version 3, which no release of podctl wrote"
    ):
        decode(3)
    with pytest.raises(WorkError, match=r"note\.json was written by a newer podctl"):
        decode(5)


@pytest.mark.parametrize("version", [None, "4", 0, True, [4]])
def test_a_file_without_a_valid_version_is_damaged(version):
    with pytest.raises(DamagedFile):
        decode(version)


def test_a_pin_of_a_later_version_is_not_replaced_or_removed(tmp_path):
    store, pin = open_store(str(tmp_path)), Pin(str(tmp_path / "job"), 10, "branch")
    store.write(pin.name, LATER)

    for action in (pin.write, pin.remove):
        with pytest.raises(FinalError, match="newer podctl"):
            action()

    assert store.read(pin.name) == LATER


def test_a_pin_of_a_later_version_is_noticed_under_any_name_and_a_damaged_one_holds(tmp_path):
    store, pin = open_store(str(tmp_path)), Pin(str(tmp_path / "job"), 10, "branch")
    store.write(pin.name, b"{")
    assert pins_on(pin.place) == [pin]

    store.write(".pins/job/all-steps", LATER)

    with pytest.raises(FinalError, match="newer podctl"):
        pins_on(pin.place)


@pytest.mark.parametrize("content", [LATER.decode(), "{"])
def test_no_run_passes_a_live_ticket_that_it_cannot_read(content, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with disk.lock(disk.root() / "queue" / machine.name() / "1.0_first-0a1b") as first:
        first.write(content)
        first.flush()
        second = pod_queue.Ticket("second", "second-2c3d", {"rank": 2.0, "after": []})

        assert [waiting["run"] for waiting in pod_queue.waiting()] == ["first", "second"]
        assert not pod_queue.is_next(second.folder)

    assert pod_queue.is_next(second.folder)
    second.give_up()


def test_a_private_file_is_private_as_a_draft_too_and_a_failed_write_changes_nothing(tmp_path):
    path = tmp_path / "file"
    with atomic_file(path, is_private=True) as draft:
        assert draft.stat().st_mode & 0o777 == 0o600
        draft.write_text("old")

    def fail_halfway():
        with atomic_file(path) as draft:
            draft.write_text("new")
            raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        fail_halfway()

    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
