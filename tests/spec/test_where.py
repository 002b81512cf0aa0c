import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.spec.sources.where import WhereError, parse_where

pytestmark = pytest.mark.unit

RECORD = {
    "lang": "no",
    "score": 3,
    "cell": " 2.50",
    "flag": "False",
    "none": None,
    "class": "a'b",
    "odd-name": 1,
    "a.b": 2,
    "meta": {"tags": ["x", "yz"], "år": 1e3, "gone": None},
}


@pytest.mark.parametrize(
    "text",
    [
        "lang == 'no' and score >= 3",
        'lang in ["no", "sv"] AND NOT score > 3',
        "1 < score <= 3 and meta.år == 1e3",
        "'x' in meta.tags and 'y' not in meta.tags and 'y' in meta.tags[-1]",
        "meta['tags'][0] == 'x' and meta.tags[7] == null and len(meta.tags) == 2",
        "cell == 2.5 and cell < 10 and cell != '2.5' and cell < '10'",
        "flag == false and not flag",
        "absent is null and lang is not None and meta.gone.below == null",
        "not absent < 1 and not absent >= 1 and absent != 1 and 'a' not in absent",
        "class == 'a\\'b' and `odd-name` == 1 and a.b == 2",
        "score in (3,) and score not in () and (score) == 3",
    ],
)
def test_what_holds_for_a_record(text):
    assert parse_where(text).test(RECORD)
    assert not parse_where(f"not ({text})").test(RECORD)


TERMS = st.sampled_from(["a", "b", "0", "2", "-1.5"])
COMPARISONS = st.tuples(TERMS, st.sampled_from(["==", "!=", "<", "<=", ">", ">="]), TERMS).map(" ".join)
EXPRESSIONS = st.recursive(
    COMPARISONS,
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["and", "or"]), inner).map(" ".join),
        inner.map("not {}".format),
        inner.map("({})".format),
    ),
    max_leaves=8,
)


@given(EXPRESSIONS, st.integers(-2, 2), st.integers(-2, 2))
def test_precedence_is_pythons(text, a, b):
    assert parse_where(text).test({"a": a, "b": b}) == eval(text, {"a": a, "b": b})


WORDS = [
    "lang",
    "meta",
    "score",
    "len",
    "in",
    "not",
    "is",
    "and",
    "null",
    "3",
    "'x'",
    "==",
    "<",
    *"()[].,'`-²",
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(WORDS), max_size=8).map(" ".join) | st.text(max_size=12))
def test_any_text_gives_a_verdict_or_a_clear_error(text):
    with contextlib.suppress(WhereError):
        assert parse_where(text).test(RECORD) in (True, False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lang = 'no'", "at column 6, not '='"),
        ("lang == 'no", "the quote at column 9 is never closed"),
        ("score >", "ends where a field or a value should follow"),
        ("__import__('os').system('true')", r"has no function __import__\(\)"),
        ("lang.startswith('n')", r"has no method startswith\(\)"),
        ("score + 1 > 2", "at column 7"),
        ("(" * 31 + "a" + ")" * 31, "nested deeper than the limit of 30"),
        ("not " * 2000 + "a", "nested deeper"),
        ("a or " * 3000 + "a", "longer than the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_a_faulty_expression_is_refused_with_its_column(text, expected):
    with pytest.raises(WhereError, match=expected):
        parse_where(text)
