"""Make untrusted text safe to print on a terminal."""

import re

_CONTROLS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff"
    r"\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"  # These change the direction, or break the line.
    # These are the rest of Unicode's default ignorable code points, which are invisible.
    r"\xad\u034f\u115f\u1160\u17b4\u17b5\u180e\u200b\u2060-\u2065\u206a-\u206f\u3164\ufeff\uffa0"
    r"\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
    # Persian, Indic scripts and emoji need joiners and variation selectors, so escape them only after ASCII.
    r"|(?<![^\x00-\x7f])[\u180b-\u180d\u180f\u200c\u200d\ufe00-\ufe0f]+"
)


def printable(text: str) -> str:
    """Escape control characters, which could move the cursor, or reorder or hide text."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
