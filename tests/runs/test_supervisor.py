"""Only a supervisor changes a run's state."""

from podctl.runs.monitor.observer import RunObserver
from podctl.runs.records.record import find_run
from podctl.runs.records.snapshot import final_snapshot
from podctl.runs.supervisor.supervisor import Supervisor
from tests.support.cli import wait_for


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_observer_sees_a_run_go_and_end_and_only_a_supervisor_records_that(podctl):
    podctl(
        "launch",
        "--pod",
        "local",
        "--name",
        "job",
        "--detach",
        "--",
        f"until [ -e {podctl.folder}/go ]; do sleep 0.1; done",
    )
    run = find_run("job")
    before = contents(run.folder)

    with RunObserver(run) as observer:
        wait_for(lambda: observer.update().state == "running")
        (podctl.folder / "go").touch()
        wait_for(lambda: observer.update().state == "succeeded")

    assert contents(run.folder) == before
    with Supervisor(run) as supervisor:
        assert supervisor.update() == final_snapshot(run, run.latest)
