"""Generates `docs/reference` from the code: `.venv/bin/python -m scripts.reference [PAGE...]`."""

import importlib
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "docs" / "reference"
MODULES = {"commands": "commands", "recipe": "recipe", "json": "json_fields", "api": "api"}  # by their pages


def render(page: str) -> str:
    return importlib.import_module(f"scripts.reference.{MODULES[page]}").render()
