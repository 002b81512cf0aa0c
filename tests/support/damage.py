"""What a crash or a careless edit leaves of a stored file."""

import contextlib
import json


def damaged(content, rng):
    """Empty, cut short, and of other shapes."""
    yield from (b"", content[: rng.randrange(1, max(len(content) - 1, 2))])
    yield rng.choice([b"[]\n", b"null\n", b'{"version": 1}\n', b'"text"\n', b"\xff\xfe\0{"])
    with contextlib.suppress(ValueError, AttributeError):
        keys = [key for key, value in json.loads(content).items() if value and isinstance(value, list | dict)]
        if keys:
            yield json.dumps(json.loads(content) | {rng.choice(keys): rng.choice([5, [5], "a"])}).encode()
