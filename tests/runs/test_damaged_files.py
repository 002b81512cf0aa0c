"""Each stored file is damaged in turn, here, on a worker and in a run's folder, under the reading commands.

The commands run in this process, since there are over a thousand.
"""

import json
import random
import re
import shutil

import psutil
import pytest

from tests.support.cli import ROOT, wait_for
from tests.support.damage import damaged

SAMPLE = ROOT / "tests/formats/run-folder"
# A shorter log is a log too, and a shorter name a name. A cache only saves work, and half a lease is none.
NEEDS_NO_WORD = re.compile(
    r"\.podctl/runs/.*(log|events\.jsonl)$|record/.*\.\d+$|mirrors/|digests|locks/|lease|claim|archived|last-pod"
)


def check_each(run, paths, commands, reset, still_listed):
    rng = random.Random(0)
    reset()
    sound = [run(*command) for command in commands]
    assert [status for status, _, _ in sound] == [0] * len(commands)
    assert paths
    for path in paths:
        reset()
        for content in damaged(original := path.read_bytes(), rng):
            reset()
            path.write_bytes(content)
            results = [run(*command) for command in commands]
            for command, (status, output, notes) in zip(commands, results, strict=True):
                if "--json" in command and not status:
                    json.loads(output)
                assert not status or path.name in notes, (path, content, notes)
                if command[0] in still_listed:
                    assert still_listed[command[0]] in output, (path, content, command)
            if [each[:2] for each in results] != [each[:2] for each in sound] and not NEEDS_NO_WORD.search(
                str(path)
            ):
                notes = "".join(notes for _, _, notes in results)
                assert re.search(rf"{re.escape(path.name)}[^\n]* is damaged[.:]\s\S", notes), (
                    path,
                    content,
                    notes,
                )
            path.write_bytes(original)


def files_under(*folders):
    found = (path for folder in folders for path in sorted(folder.rglob("*")))
    return [path for path in found if path.is_file() and path.stat().st_size]


def restorer(folder):
    """Puts back what a command may have fixed or added."""
    saved = shutil.copytree(folder, folder.with_name(f"{folder.name}.saved"))

    def reset():
        shutil.rmtree(folder)
        shutil.copytree(saved, folder)

    return reset


@pytest.mark.slow
def test_the_files_of_this_machine_and_of_a_worker(podctl, hosts, in_process, tmp_path):
    (server,) = hosts.pod("lab", 1)
    hosts.add_pod("spare", [server])
    (tmp_path / "code").mkdir()
    (tmp_path / "code/go.sh").write_text(
        """echo hello; echo '{"event": "step", "step": 3}' >> $PODCTL_EVENTS"""
    )
    launch = ["launch", "--pod", "lab", "--code", "code", "--notify", "true"]
    podctl(*launch, "--name", "other", "--", "true")
    podctl(*launch, "--name", "job", "--", "sh go.sh")
    archived = restorer(podctl.home / "runs")
    commands = [["status", "job", "--json"], ["logs", "job"], ["metrics", "job"], ["runs", "--json"]]
    listed = {"runs": '"other"', "pod": '"spare"'}

    of_pod = [["pod", "ls", "--json", "--offline"], ["exec", "-n", "--", "true"]]
    here = files_under(podctl.home / "runs/job")
    check_each(in_process, here, [*commands, ["report", "job"]], archived, listed)

    def as_if_unseen():
        archived()
        shutil.rmtree(podctl.home / "runs/job/attempt-1")

    pod_files = [*files_under(podctl.home / "pods/lab"), podctl.home / "last-pod"]
    check_each(in_process, pod_files, [commands[0], commands[3], *of_pod], as_if_unseen, listed)
    (attempt,) = server.home.glob(".podctl/runs/job-*/attempt-1")
    check_each(in_process, files_under(attempt), commands, as_if_unseen, listed)
    caches = files_under(server.home / ".podctl/mirrors", server.home / ".podctl/locks")
    check_each(in_process, caches, [["push", "--pod", "lab", "code", "pushed"]], lambda: None, {})


def test_the_files_of_a_trainers_run_and_of_its_folder(podctl, in_process, tmp_path):
    shutil.copytree(SAMPLE / "state", podctl.home, dirs_exist_ok=True)
    commands = [["status", "sample", "--json"], ["logs", "sample"], ["metrics", "sample"], ["runs", "--json"]]
    assert in_process("status", "sample")[0] == 0
    check_each(in_process, files_under(podctl.home / "runs"), commands, restorer(podctl.home / "runs"), {})

    folder = shutil.copytree(SAMPLE / "folder/sample", tmp_path / "sample")
    commands = [["status", folder, "--json"], ["logs", folder], ["metrics", folder], ["report", folder]]
    forget = lambda: shutil.rmtree(podctl.home / "runs", ignore_errors=True)  # noqa: E731
    check_each(in_process, files_under(folder / "record"), commands, forget, {})


def test_a_run_with_killed_runners_and_an_empty_state_has_failed_and_resumes(podctl, hosts):
    servers = hosts.pod("lab", 2)
    podctl("launch", "--pod", "lab", "--name", "job", "--detach", "--", "[ -e done ] || sleep 600")
    status = podctl.wait_for_status("job", lambda status: all(each["pid"] for each in status["workers"]))
    runners = [psutil.Process(each["pid"]).parent() for each in status["workers"]]
    for step in (psutil.Process.suspend, psutil.Process.kill):
        list(map(step, runners))
    (state,) = servers[1].home.glob(".podctl/runs/*/*/*/state.json")
    state.write_bytes(b"")
    (podctl.home / "runs/job/run.json").write_bytes(b"")

    shown = wait_for(
        lambda: (result := podctl.attempt("status", "job")) and "failed" in result.stdout and result
    )

    assert f"{state} on worker 1 is damaged. A resume does not need it." in shown.stderr
    for server in servers:
        (server.home / "done").touch()
    assert "job succeeded" in podctl("resume", "job")


def test_a_runner_of_a_later_release_is_reported_and_left_alone(podctl, hosts, in_process):
    (server,) = hosts.pod("lab", 1)
    podctl("launch", "--pod", "lab", "--name", "job", "--detach", "--", "sleep 600")
    status = podctl.wait_for_status("job", lambda status: status["workers"][0]["pid"])
    runner = psutil.Process(status["workers"][0]["pid"]).parent()
    runner.suspend()  # It would write its state again. As a frozen runner, it would also be evicted.
    try:
        (path,) = server.home.glob(".podctl/runs/*/*/*/state.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
        for command in (
            "status job",
            "stop job --force",
            "resume job",
            "watch job",
            "rm job -y",
            "pod rm lab -y",
        ):
            exit_status, _, notes = in_process(*command.split())
            assert exit_status == 1, command
            assert f"{path} on worker 0 was written by a newer podctl.\nUpgrade podctl." in notes
        exit_status, listed, notes = in_process("runs")
        assert (exit_status, "job" in listed, "Upgrade podctl." in notes) == (0, True, True)
        assert runner.status() == psutil.STATUS_STOPPED
        assert not (podctl.home / "runs/job/attempt-1/final.json").exists()
    finally:
        runner.resume()
