"""Ask `ssh -G` about hosts, since paramiko's own reading of ssh_config silently skips `Include` and more."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from podctl.home import write_private
from podctl.pods.login_options import LOGIN_OPTIONS
from trainer.spec.errors import RequestError, WorkError

Answer = dict[str, list[str]]

_VERSION = 2
_OF_USE = (
    *("hostname", "port", "user", "proxycommand", "proxyjump"),
    *("hostkeyalias", "userknownhostsfile", *LOGIN_OPTIONS),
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


def ask_ssh_with_digest(ssh: Sequence[str], destination: Sequence[str]) -> tuple[Answer, str]:
    """The digest changes with the answer, with any file that ssh reads, and with the SSH agent.

    It cannot cover what else a proxy command reads, such as `$AWS_PROFILE`. That needs `exec --fresh`.
    """
    answer, said = _ask([*ssh, "-v"], destination)
    contents = _contents(_FILE_READ.findall(said))
    return answer, _digest(answer, contents, os.environ.get("SSH_AUTH_SOCK"))


def _key(question: object, paths: list[str]) -> str | None:
    contents = _contents(paths)
    if contents is None or any(map(_UNSTEADY.search, contents)):
        return None
    return _digest(question, paths, contents)


def _contents(paths: list[str]) -> list[bytes] | None:
    try:
        return [Path(path).read_bytes() for path in paths]
    except OSError:
        return None


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def in_quotes(value: str) -> str:
    """As one word of an option."""
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _ask(ssh: Sequence[str], destination: Sequence[str]) -> tuple[Answer, str]:
    options, said = _dump(ssh, destination)
    for key in options.keys() & {"identityfile", "certificatefile"}:
        options[key] = [_expanded(ssh, destination, path) for path in options[key]]
    return options, said


def _expanded(ssh: Sequence[str], destination: Sequence[str], path: str) -> str:
    """ssh prints a key's path as it was written, but fills in the same tokens in a `ControlPath`."""
    if "%" in path or "${" in path:
        with contextlib.suppress(RequestError):
            asking = [*ssh, f"-oControlPath={in_quotes(f'/{path}')}"]
            return _dump(asking, destination)[0]["controlpath"][0][1:]
    return path


def _dump(ssh: Sequence[str], destination: Sequence[str]) -> tuple[Answer, str]:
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
