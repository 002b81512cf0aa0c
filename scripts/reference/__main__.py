"""Writes the pages that are named, or all of them."""

import sys

from scripts.reference import FOLDER, MODULES, render

if unknown := set(sys.argv[1:]) - MODULES.keys():
    sys.exit(f"error: there is no page {min(unknown)}. The pages are {', '.join(MODULES)}.")
for page in sys.argv[1:] or MODULES:
    (FOLDER / f"{page}.md").write_text(render(page), encoding="utf-8")
