"""Hold real output against `docs/reference/json.md`, for the fields that no type can list."""

import re

from tests.support.cli import ROOT


def undocumented(names, *commands):
    """The names that these commands' sections lack. In a documented name, capitals are a placeholder."""
    page = (ROOT / "docs/reference/json.md").read_text()
    sections = "".join(page.partition(f"\n## `{command}`\n")[2].partition("\n#")[0] for command in commands)
    documented = re.findall(r"^[|-] `([^`]+)`", sections, re.MULTILINE)
    patterns = [re.sub("(?<=/)[A-Z]+", "[^/]+", name) for name in documented]
    any_field = f"(?:{'|'.join(patterns)})"
    return {name for name in names if not re.fullmatch(any_field.replace("FIELD", any_field), name)}
