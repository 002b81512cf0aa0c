"""Parse `--hosts`: `a,b,me@c:2222,node[01-16]`, or `@FILE`."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainer.spec.errors import RequestError
from trainer.spec.text import read_text

MAX_HOSTS = 4096
_MAX_ENTRY_CHARACTERS = 1000

_ENTRY = re.compile(r"(?:\[[^\]]*\]|[^,\s])+")
_RANGES = re.compile(r"\[([0-9,\s-]+)\]")
_HOST = re.compile(
    r"(?:(?P<user>\w[\w.@\\-]*)@)?(?:(?P<name>\w[\w.-]*)|\[(?P<ipv6>[0-9a-fA-F:.]+)\])(?::(?P<port>[0-9]{1,5}))?"
)


@dataclass(frozen=True)
class Host:
    name: str
    user: str | None = None
    port: int | None = None


def parse_host(text: str) -> Host:
    match = _HOST.fullmatch(text)
    if not match or not 0 < int(match["port"] or 22) < 65536:
        raise ValueError(f"'{text}' is not a host")
    return Host(match["name"] or match["ipv6"], match["user"], int(match["port"]) if match["port"] else None)


def expand_hosts(argument: str) -> list[str]:
    """Return one `[USER@]HOST[:PORT]` for each worker, in order."""
    if argument.startswith("@"):
        path = Path(argument[1:]).expanduser()
        lines = {f"{path}:{number}": line for number, line in enumerate(read_text(path).splitlines(), 1)}
    else:
        lines = {"--hosts": argument}
    hosts: dict[str, None] = {}
    for place, line in lines.items():
        entries = line.partition("#")[0]
        try:
            if entries.count("[") != entries.count("]"):
                raise ValueError("a bracket is not closed")
            for entry in _ENTRY.findall(entries):
                for host in _expand(entry):
                    parse_host(host)
                    if host in hosts:
                        raise ValueError(f"'{host}' is listed twice")
                    hosts[host] = None
                _check_count(len(hosts))
        except ValueError as error:
            raise RequestError(
                f"{place}: {error}.", hint="Write hosts like a,b,me@c:2222,node[01-16]."
            ) from None
    if not hosts:
        raise RequestError(f"--hosts {argument} names no host.")
    return list(hosts)


def _expand(entry: str) -> list[str]:
    if len(entry) > _MAX_ENTRY_CHARACTERS:
        raise ValueError(f"an entry is longer than the limit of {_MAX_ENTRY_CHARACTERS} characters")
    names = [""]
    for index, part in enumerate(_RANGES.split(entry)):
        choices = (
            [number for span in part.split(",") for number in _numbers(span.strip())] if index % 2 else [part]
        )
        _check_count(len(names) * len(choices))
        names = [name + choice for name in names for choice in choices]
    return names


def _numbers(span: str) -> list[str]:
    match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", span)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise ValueError(f"'{span}' is not a rising range")
    first, last = int(match[1]), int(match[2] or match[1])
    _check_count(last - first + 1)
    return [str(number).zfill(len(match[1])) for number in range(first, last + 1)]


def _check_count(count: int) -> None:
    if count > MAX_HOSTS:
        raise ValueError(f"more than the limit of {MAX_HOSTS} hosts")
