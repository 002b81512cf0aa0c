"""A property test must draw the same examples whichever tests ran before it."""

import importlib

from hypothesis import given, settings
from hypothesis import strategies as st


def drawn_texts():
    texts = []
    settings(max_examples=300)(given(st.text())(lambda text: texts.append(text)))()
    return texts


def test_importing_another_module_does_not_change_the_examples(tmp_path, monkeypatch):
    before = drawn_texts()
    source = tmp_path / "literals.py"
    source.write_text(f"WORDS = {[f'word{number}' for number in range(500)]}\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("literals")

    assert drawn_texts() == before
