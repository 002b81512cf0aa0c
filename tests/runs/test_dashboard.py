import io
import re
import sys
from html.parser import HTMLParser

import pytest
from rich.console import Console

from podctl.runs.monitor.assessment import assess
from podctl.runs.records.record import Attempt, Policy, Run
from podctl.views.dashboard import Dashboard
from podctl.views.report import report_page
from podctl.views.status import status_line
from tests.support.corpus import make_recipe
from trainer.spec.accelerators import parse_accelerator

MARKUP = "[red]<script>x</script>\x1b[2J"
RECIPE = make_recipe(train={"steps": 1000, "batch_size": 8}, checkpoint={"dir": "/nowhere"})


def run_on(workers, accelerator=None):
    attempt = Attempt(
        number=1,
        pod="tpu",
        workers=workers,
        platform=None,
        cpu_devices=1,
        settings=RECIPE.to_settings(),
        started=0,
        policy=Policy(max_restarts=5),
        accelerator=accelerator,
    )
    return Run(name="job", id="1", attempts=[attempt])


def snapshot_of(run, own_seconds=(), unreachable=(), phase="training"):
    """From what runners write. Every step takes 2 s on every worker."""
    latest = {
        "phase": {"phase": phase, "time": 5000},
        "start": {"step": 0, "vocab_size": 256},
        "step": {"step": 400, "loss": 2.5, "tokens_per_second": 1234567.0, "input_wait_seconds": 0.004},
        "checkpoint": {"step": 300, "path": "/nowhere/job/300"},
    }
    vitals = {
        "host_memory_bytes": 50 << 30,
        "host_memory_limit_bytes": 400 << 30,
        "disk_free_bytes": 70 << 30,
    }
    state = {"latest": latest, "vitals": vitals, "pid": 123456, "device_memory": [9 << 30, 16 << 30]}
    state |= {"time": 5754, "seconds": 1000, "training_seconds": 800, "pace": 2.0, "step_seconds": 2.0}
    state["loss_curve"] = [[step, 2 + 40 / step] for step in range(8, 401, 8)]
    state["restarts"] = [{"time": 0, "step": 7, "worker": 1, "cause": f"worker 1: {MARKUP}"}]
    reports = {
        n: {"alive": True, "age": 0.3, "state": {**state, "own_seconds": dict(own_seconds).get(n, 0.1)}}
        for n in range(run.latest.workers)
        if n not in unreachable
    }
    return assess(run, reports, dict.fromkeys(unreachable, "it timed out."), None, is_starting=False)


def screen(snapshot, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    Console(file=file, force_terminal=True, width=80, height=24, color_system=None).print(Dashboard(snapshot))
    text = file.buffer.getvalue().decode()
    assert len(text.splitlines()) < 24
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    return text


@pytest.mark.parametrize("workers", [2, 8, 16, 64, 256])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_any_pod_fits_80_by_24_without_colour_and_its_straggler_is_named(workers, encoding):
    text = screen(snapshot_of(run_on(workers), {workers - 1: 1.1}), encoding)

    assert "step 400/1000   ETA 20m00s   loss 2.5000" in text
    assert "tokens/s 1,234,567   goodput 80%   saved 300   restarts 1 (4 left)" in text
    assert "step 7  worker 1: [red]<script>" in text
    assert re.search(
        rf"!{workers - 1} +training +400 +1,234,567 +1.1s +4ms +9.0/16G +50/400G +70G +300ms", text
    )
    assert f"worker {workers - 1}: slow: the others wait for it" in text
    assert ("█" if encoding == "utf-8" else "#") in text


def test_256_workers_are_a_grid_with_the_outliers_listed():
    text = screen(snapshot_of(run_on(256), {70: 1.1}, unreachable=[200, 201]))

    marks = "".join(re.findall(r"(?m)^ +\d+((?: [.!?]{8})+)$", text)).replace(" ", "")
    assert {n: mark for n, mark in enumerate(marks) if mark != "."} == {70: "!", 200: "?", 201: "?"}
    assert len(marks) == 256
    assert "workers 200-201: unreachable: it timed out." in text


@pytest.mark.parametrize(
    ("own_seconds", "expected"),
    [({}, ()), ({2: 0.5}, ()), ({2: 1.0}, (2,)), (dict.fromkeys(range(4), 1.9), ())],
)
def test_a_straggler_is_one_that_takes_much_longer_than_the_others(own_seconds, expected):
    assert snapshot_of(run_on(4), own_seconds).stragglers == expected


def test_a_run_whose_worker_has_failed_is_not_also_said_to_have_stalled():
    snapshot = snapshot_of(run_on(2))
    snapshot.state, snapshot.cause = "stalled", "worker 0: It hangs."
    assert "; stalled. worker 0: It hangs." in status_line(snapshot)

    snapshot.cause = "worker 0: It crashed."
    snapshot.workers[0].state, snapshot.workers[0].phase = "failed", None

    assert re.search(r"failed, step .*; worker 0: It crashed\.$", status_line(snapshot))
    assert "stalled" not in status_line(snapshot) + screen(snapshot)


def test_restarts_and_a_cause_that_are_cut_short_say_so():
    snapshot = snapshot_of(run_on(2))
    snapshot.restart_causes *= 4
    snapshot.cause = "word " * 16 * 5

    text = screen(snapshot)

    assert "word\n  and 2 more lines: see --json\n" in text.replace(" \n", "\n")
    assert "\n  and 1 more restart before these: see `podctl report`\n" in text
    snapshot.restarts = 6
    assert "and 2 more restarts before these" in report_page(run_on(2), snapshot, [])


def test_mfu_is_shown_only_where_the_peak_is_known():
    weights = 2 * (32 * 8 * (4 + 2 + 2 + 4) + 3 * 32 * 64) + 32 * 256
    flops = 6 * weights * 8 * 128
    snapshot = snapshot_of(run_on(1, "v3-8"))
    # Attention's own products add to the weights', and at this size less than as much again.
    assert 1 < snapshot.mfu * 2.0 * parse_accelerator("v3-8").peak_flops / flops < 2
    assert "MFU" in screen(snapshot)
    assert snapshot_of(run_on(1)).mfu is None


def test_the_report_plots_every_metric_needs_nothing_else_and_keeps_text_as_text():
    rows = [{"step": n, "loss": 9 / n, "gradient_norm": sys.float_info.max} for n in range(1, 5001)]
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))

    parser.feed(page := report_page(run := run_on(2), snapshot_of(run), rows))

    (line,) = [attributes["points"].split() for tag, attributes in tags if tag == "polyline"]
    heights = [float(point.split(",")[1]) for point in line]
    assert 250 < len(line) <= 500
    assert heights == sorted(heights) != sorted(heights, reverse=True)
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & attributes.keys()]
    assert "&lt;script&gt;" in page


@pytest.mark.parametrize("workers", [2, 64])
def test_a_long_compile_shows_its_time_by_the_workers_own_clock(workers):
    snapshot = snapshot_of(run_on(workers), phase="compiling")

    assert snapshot.workers[0].phase_seconds == pytest.approx(754.3)
    assert "compiling 12m34s" in screen(snapshot)


def test_a_branch_that_waits_or_is_withdrawn_is_at_its_parents_step():
    run = run_on(1)
    run.latest.settings["checkpoint"]["branch_from"] = "/nowhere/parent/300"
    state = {"latest": {}, "is_waiting": True}
    stopped = state | {"verdict": {"state": "stopped", "culprit": None}}

    waiting = assess(run, {0: {"alive": True, "age": 0, "state": state}}, {}, None, is_starting=False)
    withdrawn = assess(run, {0: {"alive": False, "age": None, "state": stopped}}, {}, None, is_starting=False)

    assert (waiting.state, waiting.step, waiting.checkpoint_step) == ("queued", 300, None)
    assert (withdrawn.state, withdrawn.step, withdrawn.cause) == ("stopped", 300, None)
