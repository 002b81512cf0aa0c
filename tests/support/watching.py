"""A run named `job` on the pod `tpu`, which goes on until it is told to end."""

from tests.support.cli import wait_for

UNTIL_GO = "import os, sys, time\nprint('up')\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.05)"


def wait_until_running(podctl, restarts):
    wait_for((podctl.home / "runs/job/run.json").exists)
    podctl.wait_for_status(
        "job", lambda status: (status["state"], status["restarts"]) == ("running", restarts)
    )


def launching(podctl, *options):
    program = ["python3", "-c", UNTIL_GO, podctl.folder / "go"]
    return ["launch", "--pod", "tpu", "--name", "job", "--max-restarts", 1, *options, "--", *program]


def start_watching(podctl, *options):
    """Until it watches, a preempted run counts as ended."""
    watch = podctl.spawn("watch", "job", *options)
    wait_for(lambda: any(podctl.home.glob("runs/job/watchers/*")))
    return watch


def finish(podctl, *watchers):
    (podctl.folder / "go").touch()
    said = [watcher.communicate(timeout=60) for watcher in watchers]
    assert [watcher.returncode for watcher in watchers] == [0] * len(watchers), said
    assert podctl.status("job")["state"] == "succeeded"
