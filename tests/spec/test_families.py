"""What a model's keys and its family promise, without any weights."""

import re
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import ROOT
from trainer.spec.errors import RequestError
from trainer.spec.families import FAMILIES, PRESETS
from trainer.spec.recipe.hf_config import export_config, model_keys
from trainer.spec.recipe.model import Changes, Model

pytestmark = pytest.mark.unit

# This has another value than the default for each key that decides the logits, with any keys that it needs.
OTHER_VALUES = {
    "dim": {"dim": 64},
    "layers": {"layers": 6},
    "heads": {"heads": 8},
    "kv_heads": {"kv_heads": 1},
    "ffn_dim": {"ffn_dim": 40},
    "head_dim": {"head_dim": 6},
    "activation": {"activation": "relu2"},
    "rope_theta": {"rope_theta": 77},
    "rope_scaling": {"rope_scaling": {"type": "llama3", "factor": 4}},
    "nope_every": {"nope_every": 2},
    "qkv_bias": {"qkv_bias": True},
    "qk_norm": {"qk_norm": True},
    "attention_scale": {"attention_scale": 0.3},
    "norm_epsilon": {"norm_epsilon": 0.01},
    "post_norms": {"post_norms": True},
    "reordered_norms": {"reordered_norms": True},
    "zero_centered_norms": {"zero_centered_norms": True},
    "scale_embeddings": {"scale_embeddings": True},
    "sliding_window": {"sliding_window": 5},
    "global_every": {"sliding_window": 5, "global_every": 2},
    "local_rope_theta": {"sliding_window": 5, "global_every": 2, "local_rope_theta": 9},
    "parallel_block": {"parallel_block": True},
    "tied_embeddings": {"tied_embeddings": True},
    "experts": {"experts": 4},
    "experts_per_token": {"experts": 4, "experts_per_token": 3},
    "shared_experts": {"experts": 4, "shared_experts": 2},
    "normalize_gates": {"experts": 4, "normalize_gates": False},
}
BASE = {"dim": 32, "layers": 4, "heads": 4, "kv_heads": 2, "ffn_dim": 48}


def test_every_field_of_the_model_says_once_what_it_changes():
    for key, field in Model.fields_by_key().items():
        assert sum(isinstance(note, Changes) for note in field.metadata) == 1, f"Annotate {key} with Changes."


def test_the_tests_below_vary_every_key_that_decides_the_logits():
    untested = {"vocab_size", "layer", "layer_every", "options"}
    assert set(Model.keys_that_change(Changes.SHAPES, Changes.ARITHMETIC)) == OTHER_VALUES.keys() | untested


@pytest.mark.parametrize("key", OTHER_VALUES)
def test_a_key_makes_another_model_and_another_config(key):
    keys = BASE | OTHER_VALUES[key]
    without = BASE | {name: value for name, value in OTHER_VALUES[key].items() if name != key}
    model, other = Model.model_validate(keys), Model.model_validate(without)

    assert model.differences_from(other)
    assert export_config(model, 259, as_scorer=False) != export_config(other, 259, as_scorer=False)


@given(st.lists(st.sampled_from(sorted(OTHER_VALUES)), max_size=6), st.booleans())
def test_any_mix_of_built_in_keys_is_exported_and_read_back(names, as_scorer):
    keys = BASE | {key: value for name in names for key, value in OTHER_VALUES[name].items()}
    config = export_config(Model.model_validate(keys), 259, as_scorer=as_scorer)

    back, expected = Model.model_validate(model_keys(config, "config")), Model.model_validate(keys)

    assert not back.differences_from(expected)
    assert back.vocab_size == 259


def test_a_key_that_no_family_knows_is_refused_and_not_dropped(monkeypatch):
    class Extended(Model):
        logit_cap: Annotated[float | None, Changes.ARITHMETIC] = None

    monkeypatch.setattr("trainer.spec.recipe.hf_config.Model", Extended)
    assert export_config(Extended.model_validate(BASE), 259, as_scorer=False)["model_type"] == "llama"
    with pytest.raises(RequestError, match=r"model\.logit_cap"):
        export_config(Extended.model_validate(BASE | {"logit_cap": 30}), 259, as_scorer=False)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_is_exported_in_the_family_that_defines_it(preset):
    config = export_config(Model.model_validate({"preset": preset}), 259, as_scorer=False)
    assert preset in FAMILIES[config["model_type"]].presets


def test_only_its_own_file_names_a_family():
    types = {*FAMILIES, *(family.multimodal_type for family in FAMILIES.values())} - {None, "podctl"}
    literal = re.compile(f"[\"']({'|'.join(types)})[\"']")
    sources = (path for package in ("podctl", "trainer") for path in (ROOT / package).rglob("*.py"))
    naming = [path for path in sources if path.parent.name != "families" and literal.search(path.read_text())]
    assert naming == []
