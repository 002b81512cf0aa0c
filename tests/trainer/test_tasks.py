"""Each bundled task's recipe, made smaller, through the whole loop in this process."""

import json
import shutil
import signal

import jax
import pytest

from tests.support.chaos import damage, saved_weights
from tests.support.cli import ROOT, write
from tests.support.json_reference import undocumented
from tests.support.peer import opened, own_outputs
from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.heartbeat import Heartbeat
from trainer.spec.errors import UserError
from trainer.spec.estimates.workload import StepWork
from trainer.spec.events import EventWriter
from trainer.spec.recipe.loader import read_recipe
from trainer.spec.tasks import FROZEN_MODELS, TASKS, FrozenModel
from trainer.tasks.pretrain import NextToken
from trainer.training.loop import Loop
from trainer.training.prepare import prepare
from trainer.training.report import Reporter
from trainer.training.start import RunSetup
from trainer.weights.export import export

pytestmark = pytest.mark.slow
SMALL = ["model={dim: 16, layers: 1, heads: 2, kv_heads: 2, ffn_dim: 16}"]
SHORT = ["train={steps: 4, batch_size: 8}", "checkpoint.every=2", "data={shuffle_window: 8, held_out: null}"]


def train(folder, task, *settings, resume="never"):
    recipe = read_recipe(ROOT / f"recipes/{task}.yml", [*SHORT, *settings]).resolve(["cpu"]).recipe
    (log := folder.with_suffix(".jsonl")).unlink(missing_ok=True)
    report, cluster = Reporter(EventWriter(log), Heartbeat()), Cluster(Membership())
    handler = signal.getsignal(signal.SIGTERM)
    run = prepare(RunSetup(recipe, str(folder), None, resume, jax.devices()[:2]), cluster, report)
    try:
        assert Loop(run, cluster, report).train()
    finally:
        signal.signal(signal.SIGTERM, handler)
        run.later_batches.close()
    steps = (event for event in map(json.loads, log.read_text().splitlines()) if event["event"] == "step")
    return [
        {name: value for name, value in step.items() if "second" not in name and name != "time"}
        for step in steps
    ]


def starting_from(folder):
    return f"model.from={folder}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "sft", "sft", *SMALL, "lora={rank: 2}")
    train(folder / "reward", "reward", starting_from(folder / "sft"))
    return folder


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("sft", []),
        ("dpo", []),
        ("reward", ["lora={}"]),
        ("ppo", ["rl.reward_model={from: 'RUNS/reward'}"]),
        ("grpo", ["lora={}"]),
    ],
)
@pytest.mark.long_except("dpo")
def test_each_task_resumes_exactly_and_without_the_weights_that_it_started_from(
    runs, tmp_path, task, settings
):
    copies = shutil.copytree(runs, tmp_path / "runs")
    settings = [starting_from(copies / "sft"), *(each.replace("RUNS", str(copies)) for each in settings)]
    unbroken = train(tmp_path / "job", task, *settings)
    assert not undocumented(unbroken[0].keys() - {"version", "event"}, "metrics")
    weights = saved_weights(tmp_path / "job/4")
    shutil.rmtree(tmp_path / "job/4")
    for path in copies.glob("*/*/weights"):
        shutil.rmtree(path)

    assert train(tmp_path / "job", task, *settings, resume="always") == unbroken[2:]
    assert saved_weights(tmp_path / "job/4") == weights != saved_weights(tmp_path / "job/2")


@pytest.mark.long
def test_an_exported_reward_model_gives_transformers_the_same_score(runs, peer, tmp_path):
    scorer, chat = opened(runs / "reward", task="reward"), [{"role": "user", "content": "på"}]
    export(scorer, str(tmp_path), None, 1 << 30)
    ids = peer("encode", tmp_path, chat)

    assert ids == [257, *"user:\npå\n".encode()]
    own = own_outputs(scorer.model, scorer.load(), [ids])[0, -1]
    assert 0 != peer("score", tmp_path, ids) == pytest.approx(own, rel=1e-3)
    again = opened(tmp_path, task="reward")
    assert own_outputs(again.model, again.load(), [ids])[0, -1] == own


def test_a_third_frozen_model_is_loaded_estimated_saved_and_removed_with_no_other_change(
    runs, tmp_path, monkeypatch
):
    monkeypatch.setitem(FROZEN_MODELS, "teacher", FrozenModel(("rl", "reward_model")))
    monkeypatch.setitem(TASKS, "sft", TASKS["sft"]._replace(frozen=("teacher",)))
    annotated = []

    def annotate(self, model, frozen, rows):
        annotated.append(set(frozen))
        return {}

    monkeypatch.setattr(NextToken, "annotate", annotate)
    settings = [starting_from(runs / "sft"), f"rl.reward_model={{from: '{runs}/sft'}}", "checkpoint.keep=1"]

    train(tmp_path / "job", "sft", *settings)

    assert annotated[0] == {"teacher"}
    assert (tmp_path / "job/frozen/teacher").is_dir()
    assert not (tmp_path / "job/2").exists()
    work = StepWork(read_recipe(ROOT / "recipes/sft.yml", settings).resolve(["cpu"]).recipe, 259)
    assert work.frozen_sizes["teacher"].parameters == work.parameters


def test_a_damaged_or_unfit_origin_is_refused(runs, tmp_path):
    damage(shutil.copytree(runs / "sft", tmp_path / "sft") / "frozen")
    for task, setting, message in (
        ("dpo", starting_from(tmp_path / "sft"), "sft/4 cannot be read"),
        ("dpo", starting_from(runs / "reward"), "is a reward model"),
        ("ppo", f"rl.reward_model={{from: '{runs}/sft'}}", "is no reward model"),
    ):
        with pytest.raises(UserError, match=message):
            train(tmp_path / "job", task, setting)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[len(w) / 0 for w in word]", r"failed at .*own.py:2: ZeroDivisionError"),
        ("[float('nan')] * len(word)", r"f\(\) gave \[nan, .* for 32 completions"),
    ],
)
def test_a_reward_function_that_fails_is_named(tmp_path, body, message):
    write(tmp_path, {"own.py": f"def f(word, **_):\n    return {body}\n"})
    with pytest.raises(UserError, match=message):
        train(tmp_path / "job", "grpo", *SMALL, f"rl.reward_function={tmp_path}/own.py:f")


def test_a_run_warns_of_lost_examples_once_and_gives_the_remedy_that_applies(tmp_path, capsys):
    answers = ["A"] * 200 + ["A" * 99] * 2
    records = ({"prompt": f"Q{n}", "completion": answer} for n, answer in enumerate(answers))
    write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, records))})
    data = "data={epochs: 1, sequence_length: 32, shuffle_window: 999}"

    train(tmp_path / "run", "sft", *SMALL, data, f"data.sources=[{{files: {tmp_path}/a.jsonl}}]")

    said = capsys.readouterr().out
    assert said.count("warning: 2 examples were shortened, summed over all passes through the data.") == 1
    assert said.count("Raise data.sequence_length (32) to keep long examples whole.") == 1
    assert "left out" not in said
