"""Send a set of files to a worker by content, so that what it already has is never sent again."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from podctl.remote.agent_client import Agent
from trainer.spec.errors import RequestError

_MESSAGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Bundle:
    digests: Mapping[str, str]  # by path within the bundle
    sources: Mapping[str, Path]  # by digest

    @classmethod
    def of(cls, files: Mapping[str, Path]) -> "Bundle":
        digests = {name: _digest(path) for name, path in sorted(files.items())}
        return cls(digests, {digest: files[name] for name, digest in digests.items()})

    @functools.cached_property
    def name(self) -> str:
        return hashlib.sha256(json.dumps(self.digests).encode()).hexdigest()[:16]

    @functools.cached_property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.sources.values())


@dataclass(frozen=True)
class Delivery:
    folder: str
    files_sent: int


def send_bundle(agent: Agent, bundle: Bundle, report: Callable[[str], None]) -> Delivery:
    missing = {
        digest: bundle.sources[digest] for digest in agent.call("missing_blobs", digests=list(bundle.sources))
    }
    total, sent = sum(path.stat().st_size for path in missing.values()), 0
    for parts, payload in _messages(missing):
        report(f"sending files: {sent / 2**20:.1f} of {total / 2**20:.1f} MiB")
        agent.call("receive_blobs", payload=payload, parts=parts)
        sent += len(payload)
    return Delivery(agent.call("assemble", name=bundle.name, files=bundle.digests), len(missing))


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None


def _messages(files: Mapping[str, Path]) -> Iterator[tuple[list[tuple[str, int, bool]], bytes]]:
    """Small files share a message and large ones span several, so neither costs a round trip each."""
    parts, payload = [], bytearray()
    for digest, path in files.items():
        with path.open("rb") as file:
            is_last = False
            while not is_last:
                room = _MESSAGE_BYTES - len(payload)
                content = file.read(room)
                is_last = len(content) < room
                parts.append((digest, len(content), is_last))
                payload += content
                if not is_last:
                    yield parts, bytes(payload)
                    parts, payload = [], bytearray()
    if parts:
        yield parts, bytes(payload)
