"""Bundled parents, hardware sections, stages and grids: all that is settled before a pod is asked."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podctl.runs.sweeps import trials_of
from tests.support.cli import write
from tests.support.corpus import ALIAS_BOMB, SMALL_RECIPE
from trainer.spec.errors import RequestError, nearest
from trainer.spec.package import bundled_recipes
from trainer.spec.recipe.loader import read_recipe
from trainer.spec.recipe.overlays import all_keys
from trainer.spec.recipe.yaml_file import dump_yaml, flow_yaml, parse_yaml

pytestmark = pytest.mark.unit

OWN = "extends: llama\ntokenizer: gpt2\ndata:\n  sources: [{files: a.txt}]\ntrain: {seed: 3, steps: 9}\n"
STAGED = f"""{SMALL_RECIPE}stages:
  - {{name: base, set: {{model.layers: 3}}}}
  - name: tune
    set: {{task: sft, train.steps: 5, optimizer: {{weight_decay: 0}}}}
    eval: piqa
    export: out
  - {{name: last}}
"""


@pytest.fixture
def draft(tmp_path):
    return lambda text, *overrides, name="my.yml": read_recipe(
        write(tmp_path, {name: text}) / name, overrides
    )


@pytest.mark.parametrize(("name", "parent"), [("my.yml", "llama"), ("llama.yml", "llama.yml")])
def test_a_bundled_parent_is_found_and_its_section_names_the_keys_that_it_overrides(
    draft, tmp_path, name, parent
):
    resolved = draft(OWN.replace("llama", parent), "train.steps=7", name=name).resolve(["cpu"])

    assert (resolved.recipe.tokenizer, resolved.recipe.train.seed) == ("bytes", 3)
    assert resolved.overridden == [f"tokenizer ({tmp_path / name}:2)", f"data.sources ({tmp_path / name}:4)"]
    assert not read_recipe(bundled_recipes()["dpo"]).resolve(["cpu"]).overridden


@pytest.mark.parametrize("cleared", ["null", "{cpu: null}"])
def test_null_clears_a_parents_sections(draft, cleared):
    resolved = draft(f"{OWN}hardware: {cleared}\n").resolve(["cpu"])

    assert (resolved.recipe.tokenizer, resolved.hardware_sections) == ("gpt2", [])


def test_a_file_wins_over_the_bundled_recipe_of_its_name(draft, tmp_path):
    write(tmp_path, {"llama.yml": SMALL_RECIPE})

    assert draft("extends: llama.yml").resolve().recipe.model.dim == 32


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        *(
            ("learning_rte", "learning_rate"),
            ("stpes", "steps"),
            ("warmup", "warmup_steps"),
            ("sede", "seed"),
        ),
        *(
            (word, None)
            for word in ("dropout", "nesterov", "lr", "betas_x", "project_name", "logging", "save")
        ),
    ],
)
def test_a_key_is_suggested_only_if_it_is_near(word, meant):
    keys = {path[-1] for path in all_keys() if path[0] in ("train", "optimizer")}

    assert nearest(word, keys) == meant


def test_each_stage_has_its_own_keys_and_the_model_of_the_one_before(draft):
    staged = draft(STAGED, "train.seed=4", "model.preset=llama-tiny")

    base, tune, last = (staged.at_stage(name).resolve() for name in staged.stage_names())

    assert [each.follows for each in (base, tune, last)] == [None, "base", "tune"]
    assert {(each.recipe.model.layers, each.recipe.train.seed) for each in (base, tune, last)} == {(3, 4)}
    assert [(each.recipe.task, each.recipe.train.steps, each.recipe.export) for each in (tune, last)] == [
        ("sft", 5, "out"),
        ("pretrain", 20, False),
    ]
    assert (tune.recipe.eval.tasks, tune.recipe.optimizer.warmup_steps, last.recipe.eval) == (
        ["piqa"],
        5,
        None,
    )
    assert draft(STAGED, "stages=null").stage_names() == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("train.steps: 5", "train.stpes: 5", r"my.yml:14: unknown key 'train.stpes'"),
        ("train.steps: 5", "train.steps: -5", r"my.yml:14: train.steps: should be greater than 0"),
        (
            "train.steps: 5",
            "model.dim: 64",
            r"my.yml:14: model.dim: is 64, and the weights of run:base have 32",
        ),
        ("export: out", "exprot: out", r"my.yml:16: unknown key 'stages.1.exprot'"),
        ("export: out", "export: [out]", r"my.yml:16: export: should be a folder, true or false"),
        ("eval: piqa", "eval: {task: piqa}", r"my.yml:15: unknown key 'eval.task'"),
        ("name: last", "name: base", r"my.yml:11: stages: two stages are named 'base'"),
        ("name: last", "name: ../x", r"my.yml:17: stages.2.name: cannot be '../x'"),
        ("{name: last}", "last", r"my.yml:17: stages.2: should be a mapping"),
        ("warmup_steps: 5", "warmup_steps: 5, schedule: wsd, decay_steps: 16", "do not fit in train.steps"),
    ],
)
def test_a_mistake_in_any_stage_is_named_with_its_line(draft, old, new, message):
    with pytest.raises(RequestError, match=message):
        draft(STAGED.replace(old, new)).at_stage("last").resolve()


def test_trials_come_in_the_grids_order_and_values_are_yaml(draft):
    grid = ["data.sources=[{files: a}, {files: 'b,c'}],[{files: d}]", "optimizer.clip_norm=3e-4, null"]

    trials = trials_of(draft(SMALL_RECIPE, "train.seed=7", "optimizer.clip_norm=9"), grid, 2)

    recipes = (trial.draft.resolve().recipe for trial in trials)
    assert [
        (each.data.sources[-1].files.rpartition("/")[2], each.optimizer.clip_norm, each.train.seed)
        for each in recipes
    ] == [(file, norm, seed) for file in ("b,c", "d") for norm in (3e-4, None) for seed in (7, 8)]


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters(codec="utf-8"), max_size=8)
)


@given(
    st.recursive(
        scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text("ab:, "), inner), max_leaves=6
    )
)
def test_a_grids_value_reaches_its_trial_unchanged(value):
    assert parse_yaml(flow_yaml(value), "--grid").value == value


@pytest.mark.parametrize("write_yaml", [flow_yaml, dump_yaml])
def test_text_of_yamls_own_characters_is_read_back_as_a_key_and_as_a_value(write_yaml):
    characters = "a1:?-,#&*!|>'\"%@`[]{} \\=<~.\n\r\t\x85\u2028\ufeff"
    texts = list(map("".join, itertools.product(characters, ["", *characters])))
    value = {text: [text] for text in texts}

    assert parse_yaml(write_yaml(value), "--grid").value == value


@pytest.mark.not_unit
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs --grid or --seeds"),
        (["--grid", "train.steps"], "expected KEY=A,B,C"),
        (["--grid", "train.steps="], "expected KEY=A,B,C"),
        (["--grid", "train.steps=1,[2"], "--grid train.steps:1: invalid YAML"),
        (
            ["--grid", "train.stpes=1,2"],
            "--grid train.stpes: unknown key 'train.stpes'.\nDid you mean 'steps'?",
        ),
        (["--grid", "train.steps=1,1"], "the value 1 comes twice"),
        (["--grid", "train.steps=1", "--grid", "train.steps=2"], "has this key twice"),
        (["--grid", "train.seed=1,2", "--seeds", 2], "has this key twice"),
        (
            ["--grid", "train.steps=1,2", "--seeds", 10**12],
            "2,000,000,000,000 trials, which is past the limit of 128",
        ),
        (["--grid", "train.steps={" + ALIAS_BOMB.strip().replace("\n", ", ") + "}"], "more than the limit"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_sweep_is_refused(refusal, recipe, arguments, message):
    assert message in refusal("sweep", recipe, "--pod", "local", "--name", "grid", *arguments)


@pytest.mark.not_unit
def test_one_wrong_trial_keeps_all_from_being_queued(refusal, podctl, recipe):
    said = refusal("sweep", recipe, "--pod", "local:1", "--name", "grid", "--grid", "train.batch_size=8,16,7")

    assert "grid-3: --grid train.batch_size: train.batch_size: 7 is not a multiple" in said
    assert not list(podctl.home.glob("runs/*"))


@pytest.mark.not_unit
def test_recipes_lists_the_bundled_ones_and_prints_each(in_process, refusal):
    listed = in_process("recipes")[1]

    for name, path in bundled_recipes().items():
        assert f"\n{name} " in listed
        assert in_process("recipes", name)[1] == path.read_text()
    assert "Did you mean 'llama'?" in refusal("recipes", "lama")
