"""`rm`, `gc`, `checkpoints` and `pull --run`."""

import json
import shutil

import pytest

from tests.support.buckets import BUCKET, Buckets
from tests.support.cli import ROOT, write
from tests.support.queue import Programs

SAMPLE = ROOT / "tests/formats/run-folder/folder/sample"
CHECKPOINT = ROOT / "tests/formats/checkpoint-10/checkpoints/sample/40"
MINE = dict.fromkeys(
    ["notes.md", "80/weights/mine.txt", "7/mine.txt", "record/mine.json", "frozen/mine"], "mine"
)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_rm_asks_and_leaves_what_the_program_wrote_which_pull_fetches(
    podctl, lab, in_process, refusal, tmp_path
):
    code = write(tmp_path / "code", {"same.txt": "a", "changed.txt": "b", "deep/same.txt": "c"})
    line = "echo $PODCTL_WORKER > deep/result.txt; echo more >> changed.txt"
    assert in_process("launch", "--name", "job", "--code", code, "--", line)[0] == 0
    Programs(podctl, in_process).launch("live", waits=True)
    on_worker = next(tmp_path.glob("**/.podctl/runs/job-*/code/worker-1")).parents[1]
    before = files_in(on_worker)

    in_process("pull", "--run", "job")
    in_process("pull", "--run", "job", "same.txt", "one")

    assert files_in(tmp_path / "job/worker-1") == ["changed.txt", "deep/result.txt"]
    assert (tmp_path / "job/worker-1/deep/result.txt").read_text() == "1\n"
    assert files_in(tmp_path / "one") == ["worker-0/same.txt", "worker-1/same.txt"]
    assert "without --code" in refusal("pull", "--run", "live")
    assert "so nothing was deleted" in refusal("rm", "job", "live", "--yes")
    assert "Pass --yes" in refusal("rm", "job")
    assert "podctl did not write 4 of the files" in in_process("rm", "job", "--dry-run")[1]
    assert files_in(on_worker) == before

    assert in_process("rm", "job", "--yes")[0] == 0

    assert files_in(on_worker) == ["code/worker-1/changed.txt", "code/worker-1/deep/result.txt"]
    assert [path.name for path in podctl.home.glob("runs/*")] == ["live"]


@pytest.mark.long
def test_gc_frees_only_what_no_live_or_queued_run_uses(podctl, in_process, tmp_path):
    (podctl.home / "cache").unlink()  # which other tests share
    podctl.variables["PODCTL_POD"] = "local:1"
    environments, home = podctl.home / "cache/environments", podctl.home / "pods/local+1/worker-0/.podctl"

    def launch(name, *options):
        requirements = write(tmp_path, {f"{name}.txt": f"# {name}"}) / f"{name}.txt"
        podctl(
            "launch",
            "--name",
            name,
            "--requirements",
            requirements,
            *options,
            "--",
            "python",
            "-c",
            "print(7)",
        )
        return {*environments.glob("own-*/"), *home.glob("bundles/*")}

    of_ended = launch("ended")
    (programs := Programs(podctl, in_process)).launch("live", waits=True)
    of_queued = launch("waiting", "--queue") - of_ended
    mine = write(home, {"bundles/mine/a": "", "runs/mine/log": ""}), write(environments, {"mine/a": ""})
    podctl.end_keepers()

    listed = podctl("gc", "--dry-run")
    assert all(path.exists() and path.name in listed for path in of_ended)
    podctl("gc", "--yes")

    assert (len(of_ended), len(of_queued)) == (2, 2)
    assert [path.exists() for path in (*of_ended, *of_queued)] == [False, False, True, True]
    assert sorted(path.name.partition("-")[0] for path in home.glob("runs/*")) == ["live", "mine", "waiting"]
    assert (mine[0] / "bundles/mine/a").exists()
    assert (mine[1] / "mine/a").exists()
    programs.let_go("live")
    podctl("watch", "waiting")
    assert podctl("logs", "ended") == podctl("logs", "waiting") == "[0] 7\n"


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "runs/sample")
    shutil.copytree(CHECKPOINT, tmp_path / "runs/sample/80", dirs_exist_ok=True)
    for name in ("frozen", "frozen.orbax-checkpoint-tmp"):
        shutil.copytree(CHECKPOINT / "weights", tmp_path / "runs/sample" / name / "reference")
    return write(tmp_path / "runs/sample", MINE)


def test_rm_takes_checkpoints_only_when_told_and_none_of_the_users_files(in_process, folder, tmp_path):
    (folder / "90").symlink_to(shutil.copytree(folder / "80", tmp_path / "linked"))
    before, linked = files_in(folder), files_in(tmp_path / "linked")
    (checkpoint,) = (
        each for each in json.loads(in_process("checkpoints", folder, "--json")[1]) if each["step"] == 80
    )
    assert (
        checkpoint["bytes"]
        == sum(path.stat().st_size for path in (folder / "80").rglob("*") if path.is_file()) - 4
    )
    frozen = (folder / "frozen/reference").rglob("*")
    assert checkpoint["frozen_bytes"] == sum(path.stat().st_size for path in frozen if path.is_file())
    assert f"{folder}/frozen" in "".join(in_process("checkpoints", folder)[1].split())

    assert "stay in" in in_process("rm", "sample", "--yes")[1]
    assert files_in(folder) == before
    assert in_process("rm", folder, "--checkpoints", "--yes")[0] == 0

    assert (files_in(folder), files_in(tmp_path / "linked")) == (sorted(MINE), linked)


@pytest.mark.long
def test_in_a_bucket_too_and_no_namesakes_files_go(podctl, folder):
    write(folder, {"80/commit_success.txt": ""})
    with Buckets() as buckets:
        for name in files_in(folder):
            buckets.put(f"runs/sample/{name}", (folder / name).read_bytes())
        buckets.put("runs/sample-2/80/commit_success.txt", b"")
        podctl.variables["STORAGE_EMULATOR_HOST"] = buckets.url

        listed = podctl.json("checkpoints", f"gs://{BUCKET}/runs/sample", "--json")
        podctl("rm", "sample", "--checkpoints", "--yes")

        assert [each["path"] for each in listed] == [f"gs://{BUCKET}/runs/sample/80"]
        kept = {f"runs/sample/{name}" for name in MINE} | {"runs/sample-2/80/commit_success.txt"}
        assert set(buckets.objects) == kept
