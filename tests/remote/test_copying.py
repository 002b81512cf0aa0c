import hashlib
import os
import signal
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podctl.remote.transfer.copying import list_folder
from podctl.remote.transfer.ignore import IgnoreRules
from podctl.remote.worker.files import tree
from podctl.remote.worker.files.mirror import Mirror
from podctl.remote.worker.protocol.errors import Refusal
from tests.support.cli import wait_for, write

ODD_NAME = 'it\'s a "$name".: [b]\n\udcff'


def picture(root):
    """Everything below `root`, found without podctl's help."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[str(path.relative_to(root))] = (stat.filemode(path.lstat().st_mode), content)
    return found


@pytest.fixture
def project(tmp_path):
    files = {
        "run.sh": "#!/bin/sh",
        "empty": "",
        "a/b/weights": os.urandom(2_500_000),
        ODD_NAME: "1",
        "twin": "1",
    }
    root = write(tmp_path / "project", {**files, "locked/inside": "text " * 9999})
    (root / "run.sh").chmod(0o750)
    (root / "locked").chmod(0o555)
    (root / "nothing here").mkdir(0o700)
    (root / "link").symlink_to("a/b")
    (root / "dangling").symlink_to("/no/such/place")
    return root


def test_push_keeps_modes_and_links_and_then_sends_only_changes(podctl, lab, project):
    def push():
        said = podctl("push", project, "~/my $code")
        assert [picture(server.home / "my $code") for server in lab] == [picture(project)] * 2
        return said

    assert push() == "workers 0-1: 8 of 8 files changed, 2.4 MiB sent.\n"
    copy = lab[1].home / "my $code"
    assert (copy / "run.sh").stat().st_mtime_ns == (project / "run.sh").stat().st_mtime_ns
    (project / "twin").touch()
    assert push() == "workers 0-1: 0 of 8 files changed, 0 bytes sent.\n"

    # Neither the size nor the time gives these changes away.
    for path, content in ((project / "run.sh", "#!/bin/SH"), (copy / "twin", "2")):
        before = path.stat()
        path.write_text(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with (copy / "run.sh").open() as in_use:
        assert push().splitlines() == [
            "worker 0: 1 of 8 files changed, 9 bytes sent.",
            "worker 1: 2 of 8 files changed, 10 bytes sent.",
        ]
        assert in_use.read() == "#!/bin/sh"  # replaced, and not written over

    (project / "a/b/weights").rename(project / "a/renamed")
    assert podctl("push", project, "~/my $code") == "workers 0-1: 1 of 8 files changed, 0 bytes sent.\n"
    assert (copy / "a/renamed").read_bytes() == (copy / "a/b/weights").read_bytes()


def test_push_honours_gitignore_unless_told_not_to(podctl, lab, tmp_path):
    rules = "\ufeff*.log\r\n\r\n# built\r\nbuild/\r\n"
    files = ["a.py", "a.log", "build/x", "sub/keep.log", "sub/drop.log", ".git/HEAD"]
    write(tmp_path / "src", {**dict.fromkeys(files, "x"), ".gitignore": rules, "sub/.gitignore": "!keep.log"})

    assert "Left out by .gitignore: 3." in podctl("push", "src", "some")
    podctl("push", "src", "all", "--all", "--workers", "0")

    assert set(picture(lab[0].home / "some")) == {
        ".gitignore",
        "a.py",
        "sub",
        "sub/.gitignore",
        "sub/keep.log",
    }
    assert picture(lab[0].home / "all") == picture(tmp_path / "src")
    assert not (lab[1].home / "all").exists()


def test_push_sends_a_private_key_only_if_it_is_named(podctl, lab, tmp_path):
    write(tmp_path / "src", {"a.py": "x"})
    subprocess.check_call(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "src/deploy"])

    assert "Left out as a private key: deploy." in podctl("push", "src", "some")
    podctl("push", "src/deploy", "named")

    assert set(picture(lab[0].home / "some")) == {"a.py", "deploy.pub"}
    assert (lab[0].home / "named").read_bytes() == (tmp_path / "src/deploy").read_bytes()


def test_what_the_destination_means(podctl, lab, tmp_path):
    write(tmp_path, {"src/f": "1"})
    pairs = [
        ("src/f", "new/name"),
        ("src/f", "new"),
        ("src/f", "made/"),
        ("src", "into/"),
        ("src/", "flat/"),
        ("src", "~"),
    ]
    for source, destination in pairs:
        podctl("push", "--workers", "0", source, destination)
    files = {name for name, (_, content) in picture(lab[0].home).items() if content == b"1"}
    assert files == {"new/name", "new/f", "made/f", "into/src/f", "flat/f", "src/f"}


def test_push_destroys_no_folder_and_one_workers_fault_stops_no_other(podctl, lab, tmp_path):
    write(tmp_path, {"src/results": "a file"})
    write(lab[0].home, {"dst/results/precious": "1"})

    assert "worker 0 (" in podctl.fails(1, "push", "src", "dst")

    assert set(picture(lab[0].home / "dst")) == {"results", "results/precious"}
    assert (lab[1].home / "dst/results").read_text() == "a file"
    assert "no file or folder gone" in podctl.fails(2, "push", "gone", "dst")


def test_pull_gives_each_worker_a_folder_and_fetches_only_changes(podctl, lab, project, tmp_path):
    podctl("push", project, "out")
    write(lab[1].home, {"out/own.txt": "only here", "out/more.txt": "too"})

    podctl("pull", "~/out", "got")

    assert [picture(tmp_path / f"got/worker-{n}/out") for n in range(2)] == [
        picture(s.home / "out") for s in lab
    ]
    assert podctl("pull", "out/", "got") == "workers 0-1: 0 files changed, 0 bytes sent.\n"
    assert "there is no out/*.txt" in podctl.fails(1, "pull", "out/*.txt", "texts")
    assert set(picture(tmp_path / "texts")) == {"worker-1", "worker-1/own.txt", "worker-1/more.txt"}


def test_pull_does_not_write_through_a_link_that_it_brought_earlier(podctl, lab, tmp_path):
    outside, source = write(tmp_path / "outside", {"file": "mine"}), lab[0].home / "out"
    source.mkdir()
    (source / "folder").symlink_to(outside)
    (source / "file").symlink_to(outside / "file")
    podctl("pull", "out", "got", "--workers", "0")
    for name in ("folder", "file"):
        (source / name).unlink()
    write(source, {"folder/file": "theirs", "file": "theirs"})

    podctl("pull", "out", "got", "--workers", "0")

    assert picture(tmp_path / "got/worker-0/out") == picture(source)
    assert {name: content for name, (_, content) in picture(outside).items()} == {"file": b"mine"}


@pytest.mark.parametrize(
    "entries",
    [
        [("../up", "file", 0o644)],
        [("/top", "file", 0o644)],
        [("a", "folder", 0o755), ("a/..", "folder", 0o755)],
        [("a", "link", 0, 0, 0, ".."), ("a/b", "file", 0o644)],
        [("a", "folder", 0o755), ("a", "link", 0, 0, 0, "..")],
        [("a", "file", 0o4755)],
    ],
)
def test_a_list_of_files_that_leads_outside_is_refused_before_anything_is_written(tmp_path, entries):
    with pytest.raises(Refusal, match="not valid"):
        Mirror(str(tmp_path / "in"), str(tmp_path / "records")).plan("", entries)
    assert picture(tmp_path) == {}


def copy(source, target, between=lambda: None):
    entries = tree.with_digests(
        tree.walk(str(source), os.listdir(source), None), lambda path: f"{source}/{path}", ""
    )
    mirror = Mirror(str(target), f"{target}.records")
    needed = [entries[index] for index in mirror.plan("", entries)]
    between()
    stream = tree.Stream([(f"{source}/{entry.path}", entry.size) for entry in needed])
    for start in range(0, stream.size, tree.MESSAGE_BYTES):
        mirror.receive(tree.unpack(stream.message(start)))
    mirror.finish()


def test_a_log_may_grow_during_a_copy_and_a_rewritten_file_replaces_nothing(tmp_path):
    source, target = write(tmp_path / "source", {"log": "one"}), tmp_path / "target"
    copy(source, target, lambda: write(source, {"log": "one two"}))
    with pytest.raises(Refusal, match="log changed while"):
        copy(source, target, lambda: write(source, {"log": "other"}))
    assert {name: content for name, (_, content) in picture(target).items()} == {"log": b"one"}


def test_a_record_under_its_name_in_older_releases_still_tells_what_was_staged(tmp_path):
    target, records = tmp_path / "target", tmp_path / "target.records"
    copy(write(tmp_path / "source", {"staged": "1"}), target)
    (record,) = records.iterdir()
    record.rename(records / f"{hashlib.sha256(bytes(target)).hexdigest()[:16]}.json")

    assert Mirror(str(target), str(records)).untouched() == {"staged"}


NAMES = st.sampled_from("abc")
LEAVES = st.sampled_from([b"", b"1", b"2", b"12345678", b"0" * 21, "a", "../b"])  # Text is a link's target.
TREES = st.dictionaries(
    NAMES, st.recursive(LEAVES, lambda inner: st.dictionaries(NAMES, inner), max_leaves=6)
)


def plant(root, shape):
    root.mkdir()
    for name, value in shape.items():
        if isinstance(value, dict):
            plant(root / name, value)
        elif isinstance(value, str):
            (root / name).symlink_to(value)
        else:
            (root / name).write_bytes(value)
    return root


def would_destroy_a_folder(old, new):
    return any(
        would_destroy_a_folder(old[name], value) if isinstance(value, dict) else bool(old[name])
        for name, value in new.items()
        if isinstance(old.get(name), dict)
    )


@settings(max_examples=150)
@given(TREES, TREES)
def test_any_tree_arrives_whole_over_any_other(old, new):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree, "MESSAGE_BYTES", 8)
        first, second, target = (
            plant(Path(folder, "old"), old),
            plant(Path(folder, "new"), new),
            Path(folder, "to"),
        )
        copy(first, target)
        assert picture(target) == picture(first)
        if would_destroy_a_folder(old, new):
            with pytest.raises(Refusal, match="not empty"):
                copy(second, target)
        else:
            copy(second, target)
            assert picture(target) == picture(first) | picture(second)


FILES = ["c.x", "a/a", "a/c.x", "a/b/c.x", "a/b/d", "b/a/b", "b/a/c.x", "b/b", "b/c.x"]
RULES = st.lists(
    st.tuples(
        st.sampled_from(["", "", "!"]),
        st.sampled_from(
            ["a", "b", "*", "*.x", "/a", "a/b", "a/*", "**/b", "a/**", "b/**/c.x", "[ab]", "c.?", "**", "#a"]
        ),
        st.sampled_from(["", "", "/"]),
    ).map("".join),
    max_size=4,
).map("\n".join)


@settings(max_examples=150)
@given(RULES, RULES, st.sampled_from([".", "b"]), st.sets(st.sampled_from(FILES), max_size=2))
def test_the_same_files_are_ignored_as_by_git(top, inner, start, tracked):
    with tempfile.TemporaryDirectory() as folder:
        root = write(Path(folder), {**dict.fromkeys(FILES, ""), ".gitignore": top, "b/.gitignore": inner})
        git = {
            "cwd": root / start,
            "env": {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"},
            "text": True,
        }
        subprocess.check_call(["git", "init", "-q", root], **git)
        is_ignored = (
            start != "." and subprocess.call(["git", "-C", root, "check-ignore", "-q", start], **git) == 0
        )
        if tracked:
            subprocess.check_call(["git", "-C", root, "add", "-f", *tracked], **git)
        if is_ignored:
            (root / ".gitignore").unlink()  # A folder that is named is sent, whatever those above say of it.
            expected = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], **git)
            (root / ".gitignore").write_text(top)
        else:
            expected = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], **git)

        listed = list_folder(root / start, IgnoreRules(root / start))

        assert sorted(entry.path for entry in listed if entry.kind == "file") == sorted(expected.split())


@pytest.mark.parametrize(
    "settings",
    [{".config/git/ignore": "*.secret"}, {".gitconfig": "[core]\nexcludesFile = ~/mine", "mine": "*.secret"}],
)
def test_the_users_global_ignore_file_counts_below_the_repositorys_own(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write(tmp_path / "home", settings)))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    root = write(
        tmp_path / "src", {"a.py": "", "deep/b.secret": "", "c.secret": "", ".gitignore": "!c.secret"}
    )
    subprocess.check_call(["git", "init", "-q", root])

    listed = list_folder(root, IgnoreRules(root))

    assert sorted(entry.path for entry in listed if entry.kind == "file") == [
        ".gitignore",
        "a.py",
        "c.secret",
    ]


def test_a_file_that_git_tracks_is_sent_whatever_gitignore_says(podctl, lab, tmp_path):
    files = ["config.json", "scores.json", "out/kept", "out/lost", "inner/own.json", "__pycache__/a.json"]
    root = write(tmp_path / "src", {**dict.fromkeys(files, "x"), ".gitignore": "*.json\nout/\n"})
    for repository, tracked in ((root, ["config.json", "out/kept"]), (root / "inner", ["own.json"])):
        subprocess.check_call(["git", "init", "-q", repository])
        subprocess.check_call(["git", "-C", repository, "add", "-f", *tracked])

    podctl("push", "src", "code")
    launched = podctl("launch", "--code", "src", "--", "cat config.json out/kept inner/own.json")
    (root / ".git/index").write_text("damaged")
    unaided = podctl.attempt("push", "src", "other")

    sent = [path for path, (_, content) in picture(lab[0].home / "code").items() if content == b"x"]
    assert sorted(sent) == ["config.json", "inner/own.json", "out/kept"]
    assert "Left out by .gitignore: scores.json, out/lost, __pycache__/a.json. " in launched
    assert "[0] xxx" in launched
    assert "is left out even if git tracks it" in unaided.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_an_interrupted_pull_leaves_no_part_of_a_file(podctl, lab, tmp_path, number):
    for server in lab:
        with (
            write(server.home, {"out/a": "small", "out/deep/big": ""})
            .joinpath("out/deep/big")
            .open("w") as big
        ):
            big.truncate(300 << 20)
    write(tmp_path, {"got/worker-0/.podctl-0123456789abcdef": "not podctl's"})

    def drafts():
        return list(tmp_path.glob("got/*/out/**/.podctl-*"))

    with podctl.spawn("pull", "out", "got") as process:
        wait_for(lambda: sum(path.parent.name == "deep" for path in drafts()) == 2, pause=0.005)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    if number == signal.SIGKILL:  # It could do nothing, so the next one does.
        assert drafts()
        podctl("pull", "out/a", "elsewhere")

    assert drafts() == []
    assert (tmp_path / "got/worker-0/out/a").read_text() == "small"
    assert (tmp_path / "got/worker-0/.podctl-0123456789abcdef").exists()
