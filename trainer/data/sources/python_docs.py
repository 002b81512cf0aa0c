"""`builtin: python-docs`: the running Python's help topics and docstrings, as a JSON Lines file."""

import ast
import functools
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

_SECTION_CHARACTERS = 1000
_SHORTEST_DOCSTRING = 80


@functools.cache
def python_docs() -> str:
    documents = dict.fromkeys([*_topic_sections(), *_docstrings()])
    return "".join(json.dumps({"text": text}) + "\n" for text in documents)


def _topic_sections() -> Iterator[str]:
    # Topics quote each other at length, which would leak training text into a held-out split.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    section = ""
    for paragraph in paragraphs:
        section += paragraph + "\n\n"
        if len(section) >= _SECTION_CHARACTERS:
            yield section.strip()
            section = ""


def _docstrings() -> Iterator[str]:
    # The modules are parsed, because some of them have side effects when they are imported.
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        module = ast.parse(path.read_bytes())
        members = [member for node in module.body if isinstance(node, ast.ClassDef) for member in node.body]
        for node in (module, *module.body, *members):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text = ast.get_docstring(node) or ""
                if len(text) >= _SHORTEST_DOCSTRING:
                    yield text
