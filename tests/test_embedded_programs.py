"""No linter reads a program in a string, and those for libtpu or a benchmark seldom run."""

import ast
import importlib
import re

from tests.support.cli import ROOT

IMPORT = re.compile(r"^from ((?:podctl|trainer)\b[\w.]*) import ([\w, ]+)", re.MULTILINE)


def test_what_they_import_of_podctl_exists():
    imports = {
        (module, name)
        for folder in ("tests", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for module, names in IMPORT.findall(node.value)
        for name in names.split(", ")
    }

    assert ("trainer.planning.compiling", "compile_step") in imports
    for module, name in sorted(imports):
        assert hasattr(importlib.import_module(module), name) or importlib.import_module(f"{module}.{name}")
