"""Keep other people's text as text on a terminal."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise move the cursor or retitle the window."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
