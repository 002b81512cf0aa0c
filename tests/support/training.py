"""Train the small recipe in this process."""

import contextlib
import signal
from dataclasses import dataclass, field

import jax

from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.heartbeat import Heartbeat
from trainer.spec.errors import UserError
from trainer.spec.events import EventWriter
from trainer.spec.recipe.loader import read_recipe
from trainer.training.loop import Loop
from trainer.training.prepare import prepare
from trainer.training.report import Reporter
from trainer.training.start import RunSetup


@dataclass
class Training:
    events: list = field(default_factory=list)
    loop: Loop | None = None
    error: UserError | None = None
    steps: list = field(default_factory=list)  # of the checkpoints that are left

    def of(self, kind, name):
        return {event["step"]: event[name] for event in self.events if event["event"] == kind}


@contextlib.contextmanager
def prepared_here(setup, cluster, report):
    """Prepare the run. Afterwards close its input, give up its claim and restore the signals' handlers."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(setup.claim.give_up)
        run = prepare(setup, cluster, report)
        stack.callback(run.later_batches.close)
        yield run


def train_here(recipe_path, name, *settings, devices=1, on_event=lambda training, event: None):
    """Goes on from the run's newest checkpoint, if it has one."""
    training, folder = Training(), recipe_path.parent / name

    class Recorder(EventWriter):
        def emit(self, kind, **fields):
            training.events.append(event := super().emit(kind, **fields))
            on_event(training, event)
            return event

    recipe = read_recipe(recipe_path, list(settings)).resolve(["cpu"]).recipe
    report, cluster = Reporter(Recorder(None), Heartbeat()), Cluster(Membership())
    setup = RunSetup(recipe, str(folder), None, "if-saved", jax.devices()[:devices])
    try:
        with prepared_here(setup, cluster, report) as run:
            training.loop = Loop(run, cluster, report)
            training.loop.train()
    except UserError as error:
        training.error = error
    training.steps = sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal())
    return training
