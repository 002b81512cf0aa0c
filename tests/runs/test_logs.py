"""Rotation, folding and the loss curve: what keeps a long run's output small."""

import itertools
import json
import statistics
import tempfile
import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podctl.remote.worker.files.rotating import RotatingFile
from podctl.remote.worker.runner.events import TrainerEvents
from podctl.runs.monitor.logs import fold_errors


@given(st.lists(st.binary(min_size=1, max_size=40), max_size=12), st.integers(1, 16), st.integers(1, 4))
def test_a_rotating_file_keeps_its_newest_bytes_at_their_offsets(writes, part_bytes, parts):
    with tempfile.TemporaryDirectory() as folder:
        file, whole = RotatingFile(Path(folder, "log"), part_bytes, parts), b"".join(writes)
        for data in writes:
            file.write(file.end(), data)
        first, kept = file.read(0, 1)[0], b""
        while data := file.read(first + len(kept), 7)[1]:
            kept += data
    assert kept == whole[first:]
    assert min(len(whole), (parts - 1) * part_bytes + 1) <= len(kept) <= parts * part_bytes


def chained(message):
    try:
        try:
            {}["key"]
        except KeyError as error:
            raise ValueError(message) from error
    except ValueError:
        return traceback.format_exc().splitlines()


def test_equal_tracebacks_fold_whatever_their_addresses_and_different_ones_do_not():
    logs = {n: ["step 1", *chained(f"<Thing at {hex(99 + n)}> from 10.0.0.{n}:80"), "bye"] for n in range(3)}
    logs[3] = [*chained("another"), "warning: low", "warning: low"]

    folds = fold_errors((worker, line) for worker, lines in logs.items() for line in lines)

    assert [(fold.workers, fold.lines) for fold in folds] == [
        ([0, 1, 2], logs[0][1:-1]),
        ([3], chained("another")),
        ([3, 3], ["warning: low"]),
    ]


def tally_of(folder, events):
    (folder / "events").write_text("".join(json.dumps(event) + "\n" for event in events))
    tally = TrainerEvents(folder / "events", {"loss_curve": [], "training_seconds": 0.0})
    tally.read()
    return tally.state()


def steps(first, last):
    figures = {"event": "step", "step_seconds": 2.0, "tokens": 30, "tokens_per_second": 10}
    return [{**figures, "step": step, "loss": 100 / step} for step in range(first, last + 1)]


@pytest.mark.parametrize("last", [1, 64, 65, 1000, 4097])
def test_the_curve_is_of_bounded_size_and_each_point_is_the_mean_of_its_steps(tmp_path, last):
    curve = tally_of(tmp_path, steps(1, last))["loss_curve"]
    assert min(last, 32) <= len(curve) <= 64
    assert curve[-1][0] == last
    for (before, _), (step, loss) in itertools.pairwise([(0, 0), *curve]):
        assert loss == pytest.approx(statistics.fmean(100 / n for n in range(before + 1, step + 1)), abs=1e-4)


def test_steps_that_are_done_again_count_once(tmp_path):
    again = tally_of(tmp_path, [*steps(1, 50), {"event": "start", "step": 30}, *steps(31, 60)])
    assert (again["training_seconds"], again["pace"]) == (120, 3)
    assert again["loss_curve"] == tally_of(tmp_path, steps(1, 60))["loss_curve"]
