"""A program's code: what is sent, what is stored, and what a resume may replace."""

import json
import os
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podctl.remote.worker.files import tree
from podctl.remote.worker.files.mirror import Mirror
from podctl.remote.worker.files.secrets import is_secret_file
from podctl.runs.records.record import Attempt, Run, UserProgram
from podctl.runs.records.run_folder import encode_for_storage
from podctl.runs.records.secrets import resolve_variables
from tests.support.cli import write
from tests.support.openssh import make_key
from trainer.spec.storage import archives


def test_a_resume_sends_todays_code_and_keeps_what_the_program_wrote(podctl, lab, in_process, tmp_path):
    crash = '[ "$PODCTL_WORKER" = 1 ] || { echo fresh > ckpt.txt; exit 1; }'
    code = write(tmp_path / "code", {"ckpt.txt": "stale", "go.sh": crash})
    assert in_process("launch", "--name", "job", "--code", "code", "--", ". ./go.sh")[0] == 1
    write(code, {"go.sh": 'echo "resumed from $(cat ckpt.txt)"'})

    status, said, _ = in_process("resume", "job")

    assert status == 0
    assert "[0] resumed from fresh" in said
    assert "[1] resumed from stale" in said
    assert "The code has changed" in said
    assert "Kept as the program wrote them: ckpt.txt." in said


def test_a_private_key_is_not_sent_and_no_secret_file_is_stored(podctl, lab, in_process, tmp_path):
    code = write(tmp_path / "code", {".env": "KEY=hunter2", ".env.example": "KEY=", "sub/a.py": ""})
    make_key(code / "id_ed25519")

    status, said, _ = in_process("launch", "--name", "job", "--code", "code", "--", "ls -A; cat .env")

    assert status == 0
    assert "Left out as private keys: id_ed25519." in said
    lines = said.splitlines()
    assert {"[0] KEY=hunter2", "[0] id_ed25519.pub"} <= set(lines)
    assert "[0] id_ed25519" not in lines
    (bundle,) = podctl.home.glob("runs/job/bundles/*.zip")
    stored = {Path(name).name for name in zipfile.ZipFile(bundle).namelist()}
    assert {".env.example", "id_ed25519.pub", "a.py"} <= stored
    assert not {".env", "id_ed25519"} & stored


@pytest.mark.parametrize(
    ("name", "content", "is_secret"),
    [
        ("prod.env", "", True),
        (".env.local", "", True),
        ("deploy", "-----BEGIN RSA PRIVATE KEY-----\r\nabc", True),
        ("sa.json", '\ufeff{\n "private_key": "-----BEGIN PRIVATE KEY-----\\nabc"}', True),
        ("adc.json", '{"refresh_token": "x", "type": "authorized_user"}', True),
        ("ca.pem", "-----BEGIN CERTIFICATE-----\nabc", False),
        ("environment.yml", "", False),
        ("test_keys.py", 'KEY = """\n-----BEGIN PRIVATE KEY-----\n"""', False),
    ],
)
def test_a_secret_file_is_known_by_its_name_or_its_content(tmp_path, name, content, is_secret):
    assert is_secret_file(write(tmp_path, {name: content}) / name) == is_secret


def as_stored(variables=(), command=("python", "train.py"), setup=None):
    program = UserProgram(command=command, code=None, requirements=None, setup=setup)
    kept = resolve_variables(variables, {})[1]
    attempt = Attempt(
        number=1,
        pod="p",
        workers=1,
        platform=None,
        cpu_devices=1,
        settings={},
        started=0,
        program=program,
        variables=kept,
    )
    return kept, json.loads(encode_for_storage(Run(name="job", id="0", attempts=[attempt])))["attempts"][0]


def test_the_storage_has_the_values_only_of_variables_that_are_known_to_be_harmless():
    secret = {"GH_PAT": "a", "DB_PWD": "b", "DATA": "https://host/x?token=c", "JAX_SECRET": "d"}
    unknown, harmless = {"RATE": "3", "DSN": "e"}, {"XLA_FLAGS": "--a=1", "WANDB_PROJECT": "demo"}

    kept, stored = as_stored([f"{name}={value}" for name, value in (secret | unknown | harmless).items()])

    assert stored["variables"] == dict.fromkeys(secret | unknown) | harmless
    assert kept == dict.fromkeys(secret) | unknown | harmless


@pytest.mark.parametrize(
    ("line", "is_stored"),
    [
        ("train --max-tokens 5 --tokenizer gpt2 --api-key $KEY", True),
        ('HF_TOKEN="${HF_TOKEN}" train --api-key $KEY data', True),
        ("python -u train.py --num_key_value_heads 8 --passes 2 --path data --token-file t.txt", True),
        ("train --api-key abc", False),
        ("train --wandb_key=abc", False),
        ("train --db-pass abc", False),
        ("train --password 'abc'", False),
        ("HF_TOKEN=abc train", False),
        ("export GH_PAT=abc", False),
        ("DB_PWD=abc train", False),
        ("SECRET_KEY_BASE=abc train", False),
        ("aws configure set aws_secret_access_key abc", False),
        ("curl -H 'Authorization: Bearer abc' host", False),
        ("curl -u me:abc host", False),
        ("wandb login abc", False),
        ("git clone https://me:abc@host/repo", False),
    ],
)
def test_a_command_that_may_hold_a_secret_is_not_stored(line, is_stored):
    for program in (as_stored(command=[line])[1]["program"], as_stored(setup=line)[1]["program"]):
        assert (line in [*program["command"], program["setup"]]) == is_stored


def test_an_archive_keeps_modes_and_links_and_writes_through_no_link(tmp_path):
    source = write(tmp_path / "source", {"go.sh": "echo", "victim/file": "through the link"})
    (source / "go.sh").chmod(0o755)
    (source / "link").symlink_to(outside := write(tmp_path / "outside", {"other": ""}))
    with (tmp_path / "a.zip").open("w+b") as archive:
        archives.pack({name: source / name for name in ("go.sh", "link")}, archive, compress=True)
        archives.unpack(archive, tmp_path / "out", with_links=True)
    assert ((tmp_path / "out/go.sh").stat().st_mode & 0o777, (tmp_path / "out/link").readlink()) == (
        0o755,
        outside,
    )

    with (tmp_path / "b.zip").open("w+b") as archive:
        archives.pack({"link": source / "link", "link/file": source / "victim/file"}, archive, compress=True)
        with pytest.raises(OSError, match="Not a directory"):
            archives.unpack(archive, tmp_path / "again", with_links=True)
    assert os.listdir(outside) == ["other"]


STEPS = st.tuples(
    st.sampled_from(["edit", "program writes", "program touches", "send", "send is cut off"]),
    st.sampled_from(["a", "b", "folder/c"]),
)


@settings(max_examples=60)
@given(st.lists(STEPS, max_size=12))
def test_code_is_replaced_exactly_where_the_program_has_not_written(steps):
    with tempfile.TemporaryDirectory() as scratch:
        code, there = write(Path(scratch, "code"), {"a": "", "folder/c": "c"}), Path(scratch, "there")
        written = {}

        def send(is_cut_off=False):
            entries = tree.with_digests(
                tree.walk(str(code), os.listdir(code), None), lambda path: f"{code}/{path}", ""
            )
            mirror = Mirror(str(there), f"{scratch}/records")
            needed = mirror.plan("name", entries, keeps_changes=True)
            for index in needed[: 1 if is_cut_off else None]:
                mirror.receive((code / entries[index].path).read_bytes())
            if not is_cut_off:
                mirror.finish()
            mirror.close()

        send()
        for number, (action, name) in enumerate(steps):
            if action == "edit":
                write(code, {name: f"edit {number}"})
            elif action == "program writes":
                write(there, {name: f"result {number}"})
                written[name] = f"result {number}"
            elif action == "program touches" and (there / name).exists():
                (there / name).chmod(0o700)
            elif action.startswith("send"):
                send(is_cut_off=action != "send")
        send()

        def texts(folder):
            return {
                str(path.relative_to(folder)): path.read_text()
                for path in folder.rglob("*")
                if path.is_file()
            }

        assert texts(there) == texts(code) | written
