"""With the next step under way, every pause must still find the state of its own step."""

import contextlib
import itertools
import json
import shutil
import signal
import time
import types
from dataclasses import dataclass, replace

import jax
import pytest

from tests.support.corpus import write_small_recipe
from tests.support.training import prepared_here, train_here
from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.heartbeat import Heartbeat
from trainer.spec.errors import WorkError
from trainer.spec.events import EventWriter
from trainer.spec.recipe.loader import read_recipe
from trainer.training import loop as loop_module
from trainer.training import stepper
from trainer.training.loop import Loop
from trainer.training.report import Reporter
from trainer.training.start import RunSetup

pytestmark = pytest.mark.slow

SETTINGS = ["train.steps=30", "checkpoint={every: 9, keep: 30}", "data.held_out={fraction: 0.1, every: 13}"]


@dataclass
class Trained:
    loop: Loop
    events: list
    ahead: list  # the steps that were reported with the next one under way
    checksums: dict

    def of(self, kind, field):
        return {event["step"]: event[field] for event in self.events if event["event"] == kind}


def train(folder, *, at_step=lambda loop, step: None, before_batch=lambda number: None, resume="never"):
    """The batches are read beforehand, so that the input's own speed decides nothing."""
    events, ahead = [], []

    class Watcher(EventWriter):
        def emit(self, kind, **fields):
            events.append(super().emit(kind, **fields))
            if kind == "step":
                ahead.extend([fields["step"]] * (loop._stepper.dispatched > fields["step"]))
                at_step(loop, fields["step"])
            return events[-1]

    def fed(batches, first):
        for number, batch in enumerate(batches, first):
            before_batch(number)
            yield batch

    if resume == "never":
        shutil.rmtree(folder / "job", ignore_errors=True)
    recipe = read_recipe(folder / "small.yml", SETTINGS).resolve(["cpu"]).recipe
    report, cluster = Reporter(Watcher(None), Heartbeat()), Cluster(Membership())
    setup = RunSetup(recipe, str(folder / "job"), None, resume, jax.devices()[:2])
    with prepared_here(setup, cluster, report) as run:
        with contextlib.closing(run.later_batches):
            batches = [next(run.later_batches) for _ in range(40)]
        loop = Loop(replace(run, later_batches=fed(batches, run.saved_step + 2)), cluster, report)
        loop.train()
    saved = folder.glob("job/[0-9]*/recipe/metadata")
    checksums = {int(path.parts[-3]): json.loads(path.read_text())["checksums"] for path in saved}
    return Trained(loop, events, ahead, checksums)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_small_recipe(tmp_path_factory.mktemp("loop")).parent


@pytest.fixture(scope="module")
def in_turn(folder):
    """As a run with slow steps goes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stepper, "_SLOW_STEP_SECONDS", 0)
        trained = train(folder)
    assert (trained.ahead, sorted(trained.checksums)) == ([], [9, 18, 27, 30])
    return trained


def test_running_ahead_changes_no_loss_and_no_checkpoint(folder, in_turn):
    trained = train(folder)

    assert len(trained.ahead) > 10
    assert not {9, 13, 18, 26, 27, 30} & set(trained.ahead)
    assert trained.checksums == in_turn.checksums
    for kind in ("step", "held_out"):
        assert trained.of(kind, "loss") == in_turn.of(kind, "loss")


def test_a_stop_that_comes_with_a_step_under_way_saves_a_state_that_resumes_exactly(folder, in_turn):
    def stop(loop, step):
        if step == 4:
            signal.raise_signal(signal.SIGTERM)

    stopped = train(folder, at_step=stop)
    ((last, _),) = stopped.of("interrupted", "signalled").items()
    assert 4 < last <= 7
    assert list(stopped.checksums) == [last] == list(stopped.of("step", "loss"))[-1:]

    resumed = train(folder, resume="always")
    assert stopped.of("step", "loss") | resumed.of("step", "loss") == in_turn.of("step", "loss")
    assert resumed.checksums[30] == in_turn.checksums[30]


def test_slow_input_is_reported_once_and_all_steps_before_its_fault_are_saved(folder, in_turn):
    def trouble(number):
        if number == 6:
            time.sleep(2)
        elif number == 21:
            raise WorkError("unreadable")

    trained = train(folder, before_batch=trouble)

    waits = trained.of("step", "input_wait_seconds")
    assert [step for step, seconds in waits.items() if seconds > 0.5] in ([3], [4])
    assert trained.loop.input_fault.message == "unreadable"
    assert max(waits) == max(trained.checksums) == 20
    assert trained.of("step", "loss").items() < in_turn.of("step", "loss").items()


@pytest.mark.parametrize("during", ["the step", "its evaluation"])
def test_with_slow_steps_a_signal_saves_the_step_in_flight_first_and_compiles_nothing(
    folder, monkeypatch, during
):
    read, compiled = stepper.Stepper.read, []

    def shut_down():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGHUP)
        compiled.clear()

    def read_with_a_signal(self):
        if self.dispatched == 3 and during == "the step":
            shut_down()
        return read(self)

    def on_event(_, event):
        if (event["event"], event.get("step"), during) == ("step", 3, "its evaluation"):
            shut_down()

    def note_compile(event, seconds, **facts):
        compiled.extend([facts] * event.endswith("backend_compile_duration"))

    monkeypatch.setattr(stepper, "_SLOW_STEP_SECONDS", 0)
    monkeypatch.setattr(stepper.Stepper, "read", read_with_a_signal)
    jax.monitoring.register_event_duration_secs_listener(note_compile)
    try:
        # No other test has arrays of this size, and so none has compiled anything for them.
        settings = "data.held_out={fraction: 0.1, every: 3}", "mesh={data: 2}", "model.ffn_dim=44"
        trained = train_here(folder / "small.yml", during, *settings, devices=2, on_event=on_event)
    finally:
        jax.monitoring.unregister_event_duration_listener(note_compile)

    kinds = [event["event"] for event in trained.events if event.get("step", 0) >= 3]
    assert kinds == ["step", "data", "checkpoint", "held_out", "interrupted"]
    assert (trained.steps, compiled) == ([3], [])


def test_a_step_that_was_done_while_the_host_was_late_reports_no_more_than_the_true_rate(folder, monkeypatch):
    """The clock is that of a device which takes 0.1 s for each step, and of a host that is late at times."""
    clock, ends = types.SimpleNamespace(now=0.0), {0: 0.0}
    dispatch, read, numbers = stepper.Stepper.dispatch, stepper.Stepper.read, itertools.count(1)

    def timed_dispatch(self):
        dispatch(self)
        ends[self.dispatched] = max(clock.now, ends[self.dispatched - 1]) + 0.1
        clock.now += 0.197 if self.dispatched % 7 == 0 else 0.001

    def timed_read(self):
        clock.now = max(clock.now, ends[next(numbers)])
        return read(self)

    monkeypatch.setattr(stepper.Stepper, "dispatch", timed_dispatch)
    monkeypatch.setattr(stepper.Stepper, "read", timed_read)
    for module in (stepper, loop_module):
        fake = types.SimpleNamespace(perf_counter=lambda: clock.now, monotonic=time.monotonic)
        monkeypatch.setattr(module, "time", fake)

    trained = train(folder)

    assert len(trained.ahead) > 10
    rates = trained.of("step", "tokens_per_second")
    true_rates = {step: tokens / 0.1 for step, tokens in trained.of("step", "tokens").items()}
    assert max(rates[step] / true_rates[step] for step in rates) == pytest.approx(1, abs=0.05)
    assert min(trained.of("step", "step_seconds").values()) == pytest.approx(0.1, abs=0.005)
