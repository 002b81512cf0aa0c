"""The commands that the manual shows."""

import re
import shlex

from tests.support.cli import ROOT


def commands_in(text, program="(?:scripts/)?podctl"):
    """The arguments of each line that starts this program, in a block of code."""
    blocks = "".join(re.findall(r"```(?:sh|console|text)\n(.*?)```", text, re.DOTALL))
    lines = re.findall(rf"^(?:\$ )?{program} ([-a-z].*)", blocks, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def commands_under(page, heading):
    section = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2].partition("\n## ")[0]
    assert commands_in(section), f"{page} has no commands under {heading}"
    return commands_in(section)
