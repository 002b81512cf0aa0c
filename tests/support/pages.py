"""The commands that the manual shows."""

import re
import shlex

from tests.support.cli import ROOT


def commands_in(text, program="(?:scripts/)?podctl"):
    """The arguments of each line that starts this program, in a block of code."""
    blocks = "".join(re.findall(r"```(?:sh|console|text)\n(.*?)```", text, re.DOTALL))
    lines = re.findall(rf"^(?:\$ )?{program} ([-a-z].*)", blocks, re.MULTILINE)
    return [shlex.split(re.sub(r" > \S+$", "", line), comments=True) for line in lines]


def block_in(path, language):
    """The first block of code in that language."""
    return re.search(rf"```{language}\n(.*?)```", (ROOT / path).read_text(), re.DOTALL)[1]


def opening_commands(page):
    return commands_in(f"```sh\n{block_in(f'docs/{page}', 'sh')}```")


def commands_under(page, heading):
    section = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2].partition("\n## ")[0]
    assert commands_in(section), f"{page} has no commands under {heading}"
    return commands_in(section)
