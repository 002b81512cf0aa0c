"""Ask `ssh -G` about hosts, since paramiko's own reading of ssh_config silently skips `Include` and more."""

import contextlib
import hashlib
import json
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from podctl.home import write_private
from trainer.spec.errors import RequestError, WorkError

Answer = dict[str, list[str]]

_VERSION = 1
_OF_USE = (
    *("hostname", "port", "user", "proxycommand", "proxyjump", "controlpath"),
    *("identityfile", "identityagent", "hostkeyalias", "userknownhostsfile"),
)
_FILE_READ = re.compile(r"^debug1: Reading configuration data (.*?)\r?$", re.MULTILINE)
# What lets an answer change while the files do not, or hosts differ in the files that they read.
_UNSTEADY = re.compile(
    rb"^\s*(match\b.*(exec|localnetwork)|canonicalizehostname|include\b.*%|[^#\n]*\$\{)", re.I | re.MULTILINE
)


def ask_ssh(ssh: Sequence[str], destination: Sequence[str]) -> Answer:
    return _ask(ssh, destination)[0]


def ask_ssh_about_all(ssh: Sequence[str], destinations: list[list[str]], memo: Path) -> list[Answer]:
    """The first is always asked. If its answer and the files behind it are as before, so are the others'."""
    if len(destinations) < 2:
        return [ask_ssh(ssh, each) for each in destinations]
    first, said = _ask([*ssh, "-v"], destinations[0])
    key = _key([_VERSION, ssh, destinations, first], _FILE_READ.findall(said))
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if key:
            return json.loads(memo.read_bytes())[key]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as pool:
        answers = [first, *pool.map(lambda each: ask_ssh(ssh, each), destinations[1:])]
    with contextlib.suppress(OSError):
        if key:
            write_private(memo, json.dumps({key: answers}).encode())
    return answers


def _key(question: object, paths: list[str]) -> str | None:
    try:
        contents = [Path(path).read_bytes() for path in paths]
    except OSError:
        return None
    if any(map(_UNSTEADY.search, contents)):
        return None
    return hashlib.sha256(repr((question, paths, contents)).encode()).hexdigest()


def _ask(ssh: Sequence[str], destination: Sequence[str]) -> tuple[Answer, str]:
    try:
        answer = subprocess.run(
            [*ssh, "-G", "-T", *destination],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except FileNotFoundError:
        raise WorkError("This pod needs the `ssh` command.", hint="Install OpenSSH's client.") from None
    if answer.returncode:
        reason = re.sub(r"(?m)^(debug\d: |OpenSSH_).*\n", "", answer.stderr).strip()
        raise RequestError(f"ssh cannot resolve {destination[-1]}: {reason}")
    options: Answer = {}
    for line in answer.stdout.splitlines():
        key, _, value = line.partition(" ")
        if key in _OF_USE:
            options.setdefault(key, []).append(value)
    return options, answer.stderr
