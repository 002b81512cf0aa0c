"""The queue that the pod keeps, with small programs under real runners on Python 3.8."""

import json
import os
import signal

import pytest

from tests.support.cli import wait_for, write
from tests.support.queue import Programs, queued, runner_of


@pytest.fixture
def programs(podctl, three_bare_workers, in_process):
    podctl.variables["PODCTL_POD"] = "lab"
    return Programs(podctl, in_process)


def test_the_pod_works_through_its_queue_alone_in_the_order_that_was_asked_for(podctl, programs, in_process):
    programs.launch("first", waits=True, is_queued=False)
    for name, status in (("fails", 3), ("withdrawn", 0), ("lost", 0), ("last", 0), ("urgent", 0)):
        programs.launch(name, "--env", "MY_TOKEN=hush-hush", status=status)

    assert "urgent is now number 1" in in_process("queue", "move", "urgent", 1)[1]
    assert "withdrawn from the queue" in in_process("stop", "withdrawn")[1]
    waiting = podctl.status("last")
    assert (waiting["state"], waiting["has_started"], waiting["workers"][2]["pid"]) == ("queued", False, None)
    os.kill(runner_of(podctl, "lost", 1), signal.SIGKILL)
    wait_for(lambda: queued(in_process)[-1] == (None, "lost"))
    assert queued(in_process)[:-1] == [(0, "first"), (1, "urgent"), (2, "fails"), (3, "last")]
    assert "--queue" in in_process("launch", "--", "true")[2]
    assert not any(b"hush-hush" in path.read_bytes() for path in podctl.folder.rglob("*") if path.is_file())

    podctl.end_keepers()
    programs.let_go("first")

    wait_for(lambda: programs.started()[-1:] == ["last"])
    assert programs.started() == ["first", "urgent", "fails", "last"]
    code, _, said = in_process("watch", "--pod", "lab")
    assert (code, "MY_TOKEN" in said) == (2, True), said
    podctl.variables["MY_TOKEN"] = "hush-hush"
    code, *said = in_process("watch", "--pod", "lab")
    assert code == 0, said  # It had not started, so it needs no budget.
    assert programs.started()[4:] == ["lost"]
    states = {
        run["run"]: (run["state"], run["restarts"]) for run in json.loads(in_process("runs", "--json")[1])
    }
    assert states == {"fails": ("failed", 0), "withdrawn": ("stopped", 0)} | dict.fromkeys(
        ("first", "urgent", "last", "lost"), ("succeeded", 0)
    )
    assert queued(in_process) == []


@pytest.mark.long
def test_a_run_whose_runner_is_killed_holds_up_nobody_and_a_watcher_gives_it_the_next_turn(
    podctl, programs, in_process
):
    programs.launch("first", "--max-restarts", 1, waits=True, is_queued=False)
    programs.launch("second", waits=True)
    programs.launch("third")
    wait_for(programs.started)

    os.kill(runner_of(podctl, "first", 0), signal.SIGKILL)
    wait_for(lambda: programs.started() == ["first", "second"])
    watch = podctl.spawn("watch", "first")
    wait_for(lambda: queued(in_process) == [(0, "second"), (1, "first"), (2, "third")])
    programs.let_go("first", "second")

    assert watch.wait(60) == 0
    assert programs.started() == ["first", "second", "first", "third"]


@pytest.mark.long
def test_a_withdrawn_run_can_be_queued_again_and_only_a_waiting_one_can_be_moved(
    programs, in_process, refusal
):
    programs.launch("first", waits=True)
    programs.launch("second")
    programs.launch("third")
    in_process("stop", "second")

    assert "second is not waiting in the queue of lab" in refusal("queue", "move", "second", 1)
    assert "Queued second, behind 2 runs" in in_process("resume", "second", "--queue")[1]
    assert "third is now number 2" in in_process("queue", "move", "third", 99)[1]
    assert queued(in_process) == [(0, "first"), (1, "second"), (2, "third")]

    assert in_process("pod", "rm", "lab", "--yes")[0] == 0
    assert programs.started() == ["first"]


@pytest.mark.long
def test_queued_programs_that_install_themselves_each_import_their_own_code(podctl, programs, tmp_path):
    project = """
[project]
name = "own"
version = "1"
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
"""
    podctl.variables["PODCTL_POD"] = "local:1"
    programs.launch("first", waits=True)
    for name in ("a", "b"):
        code = write(
            tmp_path / "code", {"pyproject.toml": project, "src/own/__init__.py": f"print('is {name}')"}
        )
        podctl("launch", "--queue", "--name", name, "--code", code, "--", "python", "-c", "import own")

    programs.let_go("first")
    podctl("watch", "first")

    assert (podctl("logs", "a"), podctl("logs", "b")) == ("[0] is a\n", "[0] is b\n")
