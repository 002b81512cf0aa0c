"""The rates of real runs: on data that ends early, and across resumes and branches."""

import json

import jax
import pytest

from tests.support.cli import write
from tests.support.corpus import SMALL_RECIPE, documents, write_small_recipe
from tests.support.training import prepared_here
from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.heartbeat import Heartbeat
from trainer.spec.events import EventWriter
from trainer.spec.package import bundled_recipes
from trainer.spec.recipe.loader import read_recipe, stored_recipe
from trainer.training.loop import Loop
from trainer.training.report import Reporter
from trainer.training.start import RunSetup

pytestmark = pytest.mark.slow

PEAK = 3e-3


class Trained(EventWriter):
    def __init__(self, draft, folder, resume="never"):
        super().__init__(None)
        self.events, self.folder, self.recipe = [], folder, draft.resolve(["cpu"]).recipe
        report, cluster = Reporter(self, Heartbeat()), Cluster(Membership())
        setup = RunSetup(self.recipe, str(folder), None, resume, jax.devices()[:1])
        with prepared_here(setup, cluster, report) as run:
            assert Loop(run, cluster, report).train()

    def emit(self, kind, **fields):
        self.events.append(super().emit(kind, **fields))
        return self.events[-1]

    def of(self, field, kind="step"):
        return {event["step"]: event[field] for event in self.events if event["event"] == kind}

    @property
    def rates(self):
        return list(self.of("learning_rate").values())

    def branch(self, step, name, *overrides):
        own = f"checkpoint.branch_from={self.folder / str(step)}"
        return Trained(
            stored_recipe(self.recipe.to_settings(), "parent", [own, *overrides]), self.folder.parent / name
        )


def is_falling(rates):
    return rates == sorted(rates, reverse=True) and rates[0] > rates[-1]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """30 steps of the default schedule."""
    path = write_small_recipe(tmp_path_factory.mktemp("schedules"))
    path.write_text(SMALL_RECIPE.replace(", warmup_steps: 5", ""))
    draft = read_recipe(path, ["train.steps=30", "checkpoint={every: 5, keep: 9}"])
    return Trained(draft, path.parent / "parent")


def test_the_bundled_sft_on_300_examples_gets_a_whole_schedule_and_keeps_it(tmp_path):
    lines = (json.dumps({"prompt": text, "completion": " Yes."}) for text in documents(300))
    write(tmp_path, {"few.jsonl": "\n".join(lines), "my.yml": "extends: sft\nhardware: null\n"})
    small = [
        "model={from: null, dim: 32, layers: 1, heads: 2, ffn_dim: 32, remat: none}",
        f"data={{sources: [{{files: {tmp_path}/few.jsonl}}], held_out: null, lanes: 4}}",
        "data.sequence_length=160",
        "train={batch_size: 8, precision: float32}",
        "checkpoint.every=5",
    ]

    run = Trained(read_recipe(tmp_path / "my.yml", small), tmp_path / "sft")

    assert 10 < len(run.rates) < 20
    assert (run.rates[0], run.rates[-1]) == pytest.approx((2e-5, 2e-6))
    assert is_falling(run.rates)
    assert run.of("steps", "start") == {0: len(run.rates)}
    # More steps than the data has change nothing.
    assert run.branch(5, "longer", "train.steps=5000").of("loss") == dict(list(run.of("loss").items())[5:])
    assert len(twice := run.branch(5, "twice", "data.epochs=2").rates) > len(run.rates)
    assert is_falling([run.rates[4], *twice])
    assert twice[-1] == pytest.approx(2e-6)


def test_30_steps_reach_their_rate_in_a_tenth_of_the_run(parent):
    assert parent.rates[:3] == pytest.approx([PEAK / 3, PEAK * 2 / 3, PEAK])
    assert parent.rates[-1] == pytest.approx(PEAK / 10)


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_bundled_recipe_leaves_its_warm_up_to_the_default(name):
    files = read_recipe(bundled_recipes()[name]).files
    layers = [*files.base, *(layer for _, layer in files.hardware)]

    assert "'warmup_steps'" not in repr([layer.settings for layer in layers])


def test_a_cooldown_falls_from_its_parents_rate_and_an_unchanged_branch_of_it_repeats_it(parent):
    cool = parent.branch(15, "cool", "optimizer.schedule=wsd", "train.steps=22", "optimizer.decay_steps=8")

    assert is_falling([parent.rates[14], *cool.rates])
    assert cool.rates[0] > 0.85 * parent.rates[14]
    assert cool.rates[-1] == pytest.approx(PEAK / 10)
    same = cool.branch(20, "same")
    for field in ("learning_rate", "loss"):
        assert list(same.of(field).values()) == list(cool.of(field).values())[-2:]


def test_a_branch_that_names_a_rate_gets_it_even_if_that_is_its_parents_peak(parent):
    flat = ["optimizer.schedule=constant", "train.steps=17"]

    assert parent.branch(15, "held", *flat).rates == [parent.rates[14]] * 2
    assert parent.branch(15, "named", *flat, f"optimizer.learning_rate={PEAK}").rates == [PEAK] * 2


def test_a_resume_to_more_steps_does_not_jump(parent):
    first = parent.branch(20, "extended", "train.steps=22", "optimizer.final_fraction=0.2")

    draft = stored_recipe(first.recipe.to_settings(), "run", ["train.steps=40"])
    resumed = Trained(draft, first.folder, "always")

    assert resumed.rates == [first.rates[-1]] * 18
