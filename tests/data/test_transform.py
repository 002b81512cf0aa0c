import contextlib

import pytest

from tests.support.cli import write
from tests.support.corpus import make_pipeline, read_all
from tests.support.shards import encoded
from trainer.data.stream.prefetch import Prefetcher
from trainer.spec.errors import UserError
from trainer.training.batch_feed import BatchFeed

pytestmark = pytest.mark.unit

RECORDS = [{"title": f"t{n}", "n": n} for n in range(4)]


def transformed(folder, code, **source):
    write(folder, {"a.parquet": encoded(".parquet", RECORDS), "own.py": code})
    return read_all({"files": str(folder / "a.parquet"), "transform": f"{folder}/own.py:f", **source})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return r['title'] if r['n'] % 2 else None", ["t1", "t3"]),
        ("return [{'text': r['title']}] * r['n']", ["t1", "t2", "t2", "t3", "t3", "t3"]),
        ("yield from 'ab'[r['n']:]", ["a", "b", "b"]),
        ("return {'tokens': [97 + r['n']]}", ["a", "b", "c", "d"]),
    ],
)
def test_a_transform_gives_none_one_or_several(tmp_path, body, expected):
    assert transformed(tmp_path, f"def f(r):\n    {body}\n") == expected


def test_the_filter_sees_what_the_transform_made(tmp_path):
    code = "def f(r):\n    return {'text': r['title'], 'square': r['n'] ** 2}\n"
    assert transformed(tmp_path, code, where="square > 3") == ["t2", "t3"]


def test_a_transform_draws_the_same_numbers_whoever_reads_the_record(tmp_path):
    code = "import random, numpy\ndef f(r):\n    return f'{random.random()} {numpy.random.rand()}'\n"
    drawn = transformed(tmp_path, code)
    assert len(set(drawn)) == 4
    assert (
        read_all({"files": str(tmp_path / "a.parquet"), "transform": f"{tmp_path}/own.py:f"}, lanes=1)
        == drawn
    )


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (
            "def f(r):\n    return 'x' * (1 // (r['n'] - 2))",
            r"a.parquet, row 3: .* at .*own.py:2: ZeroDivisionError",
        ),
        ("def f(r):\n    raise SystemExit(0)", r"own.py:2: SystemExit"),
        ("def f(r):\n    return 5", r"f\(\) gave 5 for this record"),
        ("def f(r):\n    return r", "there is no field 'text'; the fields are title, n"),
        ("def f(r):\n    return None", "the transform gives nothing"),
        ("def g(r):\n    return r", "own.py has no function 'f'"),
        ("\nimport not_installed", r"own.py:2: ModuleNotFoundError"),
        ("\n\ndef f(r:", r"own.py:3: this is not valid Python"),
    ],
)
def test_a_faulty_transform_is_named_with_its_line(tmp_path, code, expected):
    with pytest.raises(UserError, match=expected):
        transformed(tmp_path, code)


def test_the_wait_for_a_slow_transform_is_reported_with_its_batch(tmp_path):
    slow = "import time\ndef f(record):\n    time.sleep(0.5)\n    return record"
    write(tmp_path, {"own.py": slow, "a.txt": "one line"})
    pipeline = make_pipeline([{"files": f"{tmp_path}/a.txt", "transform": f"{tmp_path}/own.py:f"}], epochs=1)

    with contextlib.closing(Prefetcher(pipeline, [0], None, workers=0)) as batches:
        feed = BatchFeed(None, batches, 3, lambda: False)
        feed.wait_for(0)
        first = feed.take_waited_seconds()
        feed.wait_for(1)  # of padding, for which no record is read

    assert first > 0.25 > feed.take_waited_seconds()
