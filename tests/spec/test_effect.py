"""A key of `--set` or `--grid` that has no effect is refused, and the default seed follows `model.from`."""

import json

import pytest

from podctl.runs.records.record import Attempt, Run
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor import recording
from podctl.runs.sweeps import trials_of
from tests.support.cli import write
from tests.support.corpus import SMALL_RECIPE
from trainer.spec.errors import RequestError
from trainer.spec.recipe.effect import check_effect
from trainer.spec.recipe.loader import read_recipe

pytestmark = pytest.mark.unit

CONSTANT, WSD = "optimizer.schedule=constant", "optimizer.schedule=wsd"
GRPO = ["task=grpo", "rl={reward_function: 'r.py:f', max_new_tokens: 8}"]
TWO = "data.sources=[{files: a.txt}, {files: b.txt}]"
HELD_OUT = "data.held_out.sources=[{files: c.txt}]"
STAGES = "stages=[{name: base}, {name: tune, set: {task: dpo}}]"


@pytest.fixture
def draft(tmp_path):
    return lambda *overrides: read_recipe(write(tmp_path, {"my.yml": SMALL_RECIPE}) / "my.yml", overrides)


@pytest.mark.parametrize(
    ("key", "where_it_does_not", "where_it_applies"),
    [
        ("optimizer.decay_steps=10", [CONSTANT], [WSD]),
        ("optimizer={decay_type: linear, learning_rate: 1}", [], [WSD]),
        ("optimizer.decay_type=linear", [WSD, "optimizer.decay_steps=0"], [WSD]),
        ("optimizer.final_fraction=0", [CONSTANT], []),
        ("optimizer.warmup_steps=100", [], ["train.steps=100"]),
        ("optimizer.max_warmup_steps=1", [], ["optimizer.warmup_steps=null"]),
        ("optimizer.beta2=0.5", ["optimizer.name=adafactor"], ["optimizer.name=muon"]),
        ("optimizer.momentum=0.5", [], ["optimizer.factory=own.py:make"]),
        ("dpo.beta=1", ["task=reward"], ["task=dpo"]),
        ("dpo.beta=1", [], [STAGES]),
        ("rl.temperature=2", [], GRPO),
        ("rl.gamma=0.5", GRPO, ["task=ppo", GRPO[1]]),
        ("rl.clip=0.5", GRPO, [*GRPO, "rl.updates=2"]),
        ("model.balance_loss=1", [], ["model.experts=4"]),
        ("model.normalize_gates=false", ["model={experts: 4, experts_per_token: 1}"], ["model.experts=4"]),
        ("model.preset=llama-1b", [], ["model.layers=null"]),
        (
            "model.rope_scaling.low_freq_factor=2",
            ["model.rope_scaling={type: linear, factor: 2}"],
            ["model.rope_scaling={type: llama3, factor: 2}"],
        ),
        ("data.long_documents=trim", ["task=sft"], []),
        ("data.shuffle_window=4", ["data.shuffle=false"], []),
        ("data.epochs=2", ["data.sources.0.epochs=1"], [TWO, "data.sources.0.epochs=1"]),
        ("data.sources.0.weight=3", [], [TWO]),
        ("data.sources.0.epochs=3", [TWO, "data.sources.0.when_exhausted=repeat"], []),
        ("data.held_out.batches=2", [HELD_OUT, "data.held_out.tokens=9"], [HELD_OUT]),
        ("stages.0.set.dpo.beta=1", [STAGES], [STAGES, "task=dpo"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_is_refused_only_where_it_does_not_apply(draft, key, where_it_does_not, where_it_applies):
    with pytest.raises(RequestError, match=f"--set {key.partition('=')[0]} has no effect: .* only if"):
        check_effect([draft(*where_it_does_not, key)])

    check_effect([draft(*where_it_applies, key)])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.sources.0.text=body", TWO], "the later --set data.sources replaces it"),
        (["lora.rank=4", "lora=null"], "the later --set lora replaces it"),
        (["rl.reward_model.from=run:judge"], "rl applies only if `task` is ppo or grpo"),
        ([HELD_OUT, "data.held_out.sources.0.epochs=2"], "applies only if the source is trained on"),
    ],
)
def test_the_refusal_names_its_reason(draft, overrides, message):
    with pytest.raises(RequestError, match=message):
        check_effect([draft(*overrides)])


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.steps=20", "optimizer.decay_type=cosine", "dpo.beta=0.1", "optimizer.decay_steps=null"],
        ["train.steps=8", "train.steps=9"],
        ["checkpoint={every: 5, keep: 1}", "checkpoint.every=7"],
        [TWO, "data.sources.1.text=body", "lora={}", "train.skip_spikes=true", "mesh=auto"],
    ],
)
def test_the_value_in_force_may_be_repeated_and_a_mapping_amended(draft, overrides):
    assert check_effect([draft(*overrides)]) is None


def test_a_key_of_a_grid_must_matter_in_some_trial(draft):
    def check(*grid, overrides=()):
        check_effect([trial.draft for trial in trials_of(draft(*overrides), grid, 2)])

    check("optimizer.schedule=constant,wsd", "optimizer.decay_steps=5,10")
    check("optimizer.name=adamw,muon", overrides=["optimizer.momentum=0.5"])
    check("train.steps=8,9", overrides=["train.steps=7"])
    with pytest.raises(RequestError, match="all its values give the same run"):
        check("model.preset=palm-8b,palm-62b")


@pytest.mark.not_unit
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["launch", "--set", CONSTANT, "--set", "optimizer.decay_steps=10"], "--set optimizer.decay_steps"),
        (["launch", "--set", STAGES, "--set", "rl.updates=2"], "--set rl.updates"),
        (["launch", "--set", "checkpoint.dir=here", "--storage", "there"], "--set checkpoint.dir"),
        (["sweep", "--grid", "model.preset=llama-tiny,llama-1b"], "--grid model.preset"),
    ],
)
def test_a_launch_or_a_sweep_is_refused_before_it_makes_a_run(refusal, podctl, recipe, arguments, message):
    said = refusal(*arguments, recipe, "--pod", "local:1", "--name", "idle", "--detach")

    assert f"{message} has no effect" in said
    assert not list(podctl.home.glob("runs/*"))


@pytest.mark.not_unit
def test_plan_refuses_it_too(refusal):
    assert "--set dpo.beta has no effect" in refusal("plan", "llama", "--quick", "--set", "dpo.beta=1")


@pytest.mark.not_unit
@pytest.mark.parametrize("command", [["resume", "a"], ["resume", "both"], ["branch", "a", "--name", "new"]])
def test_a_resume_or_a_branch_is_refused_and_leaves_the_run_as_it_was(draft, refusal, podctl, command):
    for name in "ab":
        settings = draft("checkpoint.dir=/nowhere").resolve().recipe.to_settings()
        attempt = Attempt(
            number=1, pod="local:1", workers=1, platform=None, cpu_devices=1, settings=settings, started=0
        )
        recording.save_run(run := Run(name=name, id="0a1b2c3d", attempts=[attempt], sweep="both"))
        stopped = {"state": "stopped", "step": 9, "checkpoint_step": 9}
        final = Snapshot.model_validate(Snapshot.blank(name, "local:1", 20).model_dump() | stopped)
        recording.save_final(run, attempt, final)
    before = {path: path.read_bytes() for path in podctl.home.glob("runs/**/*.json")}

    said = refusal(*command, "--set", "optimizer.decay_steps=10")

    assert "--set optimizer.decay_steps has no effect" in said
    assert {path: path.read_bytes() for path in podctl.home.glob("runs/**/*.json")} == before


def test_each_run_of_a_chain_has_a_seed_of_its_own_unless_one_is_given(draft, tmp_path):
    def saved(name, recipe):
        write(tmp_path, {f"{name}/20/recipe/metadata": json.dumps({"settings": recipe.to_settings()})})
        return f"model.from=run:{tmp_path / name}"

    first = draft().resolve().recipe
    second = draft(from_first := saved("first", first)).resolve().recipe
    third = draft(saved("second", second)).resolve().recipe
    staged = draft("stages=[{name: a}, {name: b}, {name: c}]")

    seeds = [each.train.seed for each in (first, second, third)]
    assert len(set(seeds)) == 3
    assert [staged.at_stage(name).resolve().recipe.train.seed for name in "abc"] == seeds
    assert draft(from_first, "train.seed=0").resolve().recipe.train.seed == 0
    trials = trials_of(draft(from_first), (), 2)
    assert [trial.draft.resolve().recipe.train.seed for trial in trials] == [seeds[1], seeds[1] + 1]
