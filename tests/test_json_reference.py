from typing import TypedDict

import pytest

from scripts.reference.json_fields import describe
from tests.support.json_reference import undocumented


class Inner(TypedDict):
    told: int
    """It has a docstring."""
    untold: int
    last: int


class Outer(TypedDict):
    items: list[Inner] | None
    """It has a docstring."""


def test_a_field_without_a_docstring_is_refused_however_deep_it_lies():
    with pytest.raises(ValueError, match=r"Inner has no docstring under untold, last\."):
        list(describe(Outer, "`outer`", {}))


def test_a_placeholder_does_not_hide_an_undocumented_metric():
    known = {"loss", "own/mine", "held_out_kl", "held_out_own/mine", "held_out/web/loss", "eval/quiz/acc"}
    unknown = {"entropy", "held_out_entropy", "held_out/web/entropy", "eval/quiz"}

    assert undocumented(known | unknown, "metrics") == unknown
