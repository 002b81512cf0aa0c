"""Whatever the user's own program writes, and what is made of its silence."""

import io
import json
import re
import signal
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podctl.remote.worker.runner import events
from podctl.remote.worker.runner.events import bounded_lines, parse_event
from podctl.runs.monitor import metrics
from tests.support.cli import write
from tests.support.relay import Relay
from tests.support.stand_in import causes

ODD_EVENTS = [
    '{"event": "step", "step": 1, "loss": 1%s}' % ("0" * 400),
    '{"event": "step", "step": 1%s}' % ("0" * 400),
    '{"event": "step", "step": 1%s}' % ("0" * 30),
    '{"event": "step", "step": true}',
    '{"event": "step", "step": 2, "loss": "low"}',
    '{"event": "step", "step": 2, "deep": %s}' % ("[" * 990 + "]" * 990),
    '{"event": "step", "step": 2, "long": "%s"}' % ("x" * 3_000_000),
    '{"event": "start", "step": 0}',
    '{"version": 99, "event": "checkpoint"}',
    *("[]", "null", "5", "\0\udcff", ""),
    '{"event": "step", "step": 3, "loss": 1e999, "tokens": 1e999, "time": "now", "name": "\\ud83d"}',
    '{"event": "step", "step": 4, "loss": 1e199, "tokens_per_second": -1e199, "learning_rate": [NaN]}',
]
PRELUDE = """
import os, time
def emit(text):
    with open(os.environ["PODCTL_EVENTS"], "a") as file:
        print(text, file=file)
def step(number):
    emit('{"event": "step", "step": %d}' % number)
with open("lives", "ab") as file:
    life = file.tell()
    file.write(b".")
worker = int(os.environ["PODCTL_WORKER"])
"""


def strictly(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def python(code):
    return "--", sys.executable, "-Sc", PRELUDE + code


def test_no_event_breaks_a_command_and_opening_stderr_anew_loses_no_line(podctl, lab, tmp_path):
    write(
        tmp_path,
        {"events": "\n".join([*ODD_EVENTS, '{"event": "step", "step": 5}']).encode(errors="surrogateescape")},
    )
    line = "echo one; echo two > /dev/stderr; echo three > /dev/stdout"
    line += f'; cat {tmp_path}/events >> "$PODCTL_EVENTS"'
    podctl("launch", "--name", "job", "--detach", "--", f"{line}; echo four; sleep 600")
    podctl.wait_for_status("job", lambda status: all(each["step"] == 4 for each in status["workers"]))

    for _ in ("running", "stopped"):
        assert strictly(podctl("status", "--json"))["loss"] == strictly(podctl("runs", "--json"))[0]["loss"]
        shown = podctl.attempt("metrics")
        rows = list(map(strictly, shown.stdout.splitlines()))
        assert "8 of the lines in" in shown.stderr
        assert [(row["step"], row["loss"]) for row in rows] == [(3, None), (4, 1e199), (5, None)]
        assert podctl("logs", "--workers", 1) == "[1] one\n[1] two\n[1] three\n[1] four\n"
        for command in (["status"], ["runs"], ["report"], ["stop", "job"]):
            podctl(*command)


def test_steps_are_in_order_after_a_resume_and_a_repeated_one_is_kept_apart(podctl, lab):
    code = "[step(n) for n in ((10, 20), (5, 15, 20))[life]]; time.sleep(0.5); os._exit(1 - life)"
    podctl.fails(1, "launch", "--name", "job", *python(code))
    assert "Resumed job." in podctl("resume", "job")

    assert [row["step"] for row in podctl.metrics("job")] == [5, 10, 15, 20]
    replaced = podctl.json("metrics", "--replaced")
    assert (replaced["step"], replaced["attempt"]) == (20, 1)


def test_with_a_heartbeat_the_worker_that_falls_behind_is_named_and_all_restart(podctl, lab):
    code = "step(1); worker or step(2); life or time.sleep(600)"
    podctl("launch", "--name", "job", "--heartbeat", 2, *python(code))

    status = podctl.status("job")
    assert (status["state"], status["restarts_left"]) == ("succeeded", 49)
    assert re.fullmatch(r"worker 1: wrote no event for \d+ s\.", *causes(status))
    assert "for your own program" in podctl.fails(2, "launch", "llama", "--heartbeat", 2)


def test_any_event_of_one_worker_is_a_heartbeat_and_without_the_option_silence_is_no_hang(podctl, lab):
    beating = (
        """[(worker or emit('{"event": "alive"}'), time.sleep(0.25)) for _ in range(16 + 12 * worker)]"""
    )
    podctl("launch", "--name", "beating", "--heartbeat", 2, *python(beating))
    podctl(
        "launch",
        "--name",
        "silent",
        "--max-restarts",
        1,
        "--hang-timeout",
        3,
        *python("step(1); time.sleep(4)"),
    )
    assert [run["restarts"] for run in podctl.json("runs", "--json")] == [0, 0]


def test_a_program_that_never_reports_hangs_too(podctl, lab):
    said = podctl.fails(1, "launch", "--heartbeat", 1, "--max-restarts", 0, "--", "sleep 600")
    assert "every worker: wrote no event for 1" in said


def test_runs_gives_a_frozen_pods_run_as_it_was_last_seen(podctl, hosts):
    (server,) = hosts.pod("other", 1)
    podctl("launch", "--pod", "other", "--name", "done", "--", "true")
    with Relay(server.port) as relay:
        hosts.add_pod("lab", [relay.host])
        podctl("launch", "--pod", "lab", "--name", "job", "--detach", *python("step(7); time.sleep(600)"))
        podctl.wait_for_status("job", lambda status: status["step"] == 7)
        podctl("status", "job")
        relay.freeze()
        server.process.send_signal(signal.SIGSTOP)
        try:
            found = [(run["run"], run["state"], run["step"]) for run in podctl.json("runs", "--json")]
        finally:
            server.process.send_signal(signal.SIGCONT)

    assert found == [("done", "succeeded", 0), ("job", "stalled", 7)]


JSON = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists)


@given(st.dictionaries(st.sampled_from(["step", "loss", "tokens_per_second", "other"]), JSON))
def test_an_event_is_either_ignored_or_valid_json(fields):
    event = parse_event(json.dumps({"event": "step", "step": 1, **fields}).encode() + b"\n", is_trainer=False)
    assert event is None or type(strictly(json.dumps(event))["step"]) is int


@given(st.lists(st.binary(max_size=30).map(lambda text: text.replace(b"\n", b""))), st.booleans())
def test_long_lines_are_passed_over_and_no_byte_is_miscounted(lines, is_growing):
    content = b"".join(line + b"\n" for line in lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(events, "MAX_LINE_BYTES", 8)
        pieces = list(bounded_lines(io.BytesIO(content + b"half" * is_growing)))
    assert [piece[:-1] for piece in pieces if piece.endswith(b"\n")] == [n for n in lines if len(n) < 8]
    assert sum(map(len, pieces)) == len(content)


NUMBER = st.from_regex(r"-?\d{1,20}(\.\d{0,3})?([eE][-+]?\d{1,3})?", fullmatch=True)
NAME = st.sampled_from(["step", "event", "version", "loss", "tokens_per_second", "train/loss", "é"])
LABEL = st.sampled_from(
    ["2.5", "null", "true", '"loss"', '": "', '"a b"', '"\\"', "NaN", '"\\ud83d"', '"\x7f"']
)


@given(st.just("7") | NUMBER, st.lists(st.tuples(NAME, LABEL | NUMBER), max_size=3))
def test_metrics_have_the_event_that_the_runner_reads(step, fields):
    pairs = "".join(f', "{name}": {value}' for name, value in [("step", step), *fields])
    line = f'{{"event": "step"{pairs}}}\n'.encode()
    event = metrics._Source(io.BytesIO(), 1, is_trainer=False).parse(line)
    row = event and metrics._encode_row(event).decode()
    assert (row and strictly(row)) == parse_event(line, is_trainer=False)
    assert not row or row[:-1].isprintable()


def test_a_byte_order_mark_hides_no_event():
    assert parse_event('{"event": "step", "step": 1}\n'.encode("utf-8-sig"), is_trainer=False)["step"] == 1
