"""The schema for editors must agree with the loader, which is the independent answer here."""

import json

import jsonschema
import pytest

from tests.support.cli import ROOT
from trainer.spec.errors import RequestError
from trainer.spec.recipe.json_schema import recipe_json_schema
from trainer.spec.recipe.loader import read_recipe
from trainer.spec.recipe.yaml_file import parse_yaml

pytestmark = pytest.mark.unit

RECIPES = sorted((ROOT / "recipes").glob("**/*.yml"))
BASE = "{model: {preset: llama-tiny}, data: {sources: [{builtin: python-docs}]}}"


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft7Validator(json.loads(json.dumps(recipe_json_schema())))


def complaints(validator, text):
    # An editor reads YAML as JSON, in which every key is text.
    document = json.loads(json.dumps(parse_yaml(text, "the recipe").value))
    return [error.message for error in validator.iter_errors(document)]


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "base.yml").write_text(BASE)
        (tmp_path / "r.yml").write_text(f"extends: base.yml\n{text}")
        return list(read_recipe(tmp_path / "r.yml").resolve_stages(["cpu"]))

    return load


def test_the_schema_is_valid(validator):
    jsonschema.Draft7Validator.check_schema(validator.schema)


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.name)
def test_a_bundled_recipe_is_accepted(validator, path):
    assert complaints(validator, path.read_text()) == []


def test_a_recipe_with_every_key_resolved_is_accepted(validator, load):
    [resolved] = load("lora: {}\neval: {tasks: piqa}\ntrain: {skip_spikes: true}")
    assert complaints(validator, json.dumps(resolved.recipe.to_settings())) == []


@pytest.mark.parametrize(
    "text",
    [
        "mesh: auto",
        "mesh: {tensor: 2, data: -1}",
        "train: {skip_spikes: true, steps: 1e3, options: null}",
        "train: {skip_spikes: {window: 16}}",
        "lora: {}",
        "lora: {targets: all-linear}",
        "lora: {targets: [q_proj, value]}",
        "eval: {tasks: 'piqa,arc_easy'}",
        "data: {sources: [{files: a.txt, weight: {1: 0.7, 5000: 0.2}, transform: 'a.py:f', text: [a, b]}]}",
        "data: {sources: {0: {name: docs}}}",
        "model: {layers: null, layer: 'a.py:Layer', options: {gated: true}}",
        "optimizer:\ntokenizer:\nexport:\nrequirements:\ngeneration_config:\nstages:\nhardware:",
        "generation_config: {eos_token_id: [1, 2], top_k: null}",
        "accelerator: v5litepod-16",
        "hardware: {cpu: null, v4: {}, v5litepod-16: {train: {steps: 5}}, gpu: {stages: [{name: a}]}}",
        "stages: [{name: a, eval: piqa}, {name: b, eval: [piqa], export: true}, {name: c, eval: {tasks: a}}]",
        "stages: [{name: a, set: {task: sft, train: {seed: 1}, train.steps: 5, data.sources.0.weight: 2}}]",
        "stages: [{name: a, set: {generation_config.top_k: 5, data.held_out.fraction: 0.1}}]",
    ],
)
def test_a_shorthand_that_the_loader_takes_is_accepted(validator, load, text):
    load(text)
    assert complaints(validator, text) == []


@pytest.mark.parametrize(
    "text",
    [
        "optimiser: {}",
        "optimizer: {learning_rte: 1}",
        "train: {steps: many}",
        "train: {steps: 0}",
        "train: {steps: null}",
        "train: {loss: focal}",
        "model: {preset: llama-8b}",
        "mesh: automatic",
        "mesh: {tensor: 0}",
        "lora: {targets: [lm_head]}",
        "data: {sources: [{file: a.txt}]}",
        "data: {sources: [{files: a.txt, weight: {first: 1}}]}",
        "hardware: {v9: {}}",
        "hardware: {cpu: {trian: {}}}",
        "hardware: {cpu: {train: {steps: many}}}",
        "hardware: {v6e-16: {train: {stpes: 5}}}",
        "hardware: {cpu: {extends: llama}}",
        "stages: [{name: a, task: sft}]",
        "stages: [{name: a, set: {train.stpes: 5}}]",
        "stages: [{name: a, set: {train.steps: many}}]",
        "stages: [{name: a, set: {data.sources.0.wieght: 2}}]",
    ],
)
def test_a_mistake_that_the_loader_refuses_is_refused(validator, load, text):
    with pytest.raises(RequestError):
        load(text)
    assert complaints(validator, text)


def test_descriptions_are_plain_text_with_the_keys_conditions(validator):
    sections = validator.schema["definitions"]
    described = [
        key["description"]
        for section in sections.values()
        for key in section["properties"].values()
        if "$ref" not in key
    ]
    assert [text for text in described if not text or "](" in text] == []
    assert (
        "only if `optimizer.schedule` is wsd"
        in sections["Optimizer"]["properties"]["decay_steps"]["description"]
    )
