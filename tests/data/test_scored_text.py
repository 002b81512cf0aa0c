"""Which text `eval` scores, and the length that a model is said to take."""

import json

import pytest

from tests.support.checkpoints import save_random_model
from tests.support.cli import write
from tests.support.corpus import make_recipe, model_of
from tests.support.json_reference import undocumented
from tests.support.shards import encoded
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import BYTES
from trainer.evaluation.perplexity import Perplexity, default_length, scoring_stream
from trainer.spec.recipe.hf_config import export_config
from trainer.spec.recipe.loader import read_model, read_recipe
from trainer.spec.recipe.origins import origin_of_run
from trainer.spec.recipe.source import Source


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("short") / "run", data={"sequence_length": 64})


@pytest.mark.parametrize(
    ("rows", "given", "expected"), [(256, "", 256), (32, "", 64), (256, ", max_length: 128", 128)]
)
def test_an_export_takes_the_longest_rows_that_its_weights_were_trained_on(
    short_run, tmp_path, rows, given, expected
):
    data = {"sequence_length": rows, "sources": [{"files": "a.txt"}]}
    text = f"model: {{from: {short_run}{given}}}\ndata: {json.dumps(data)}\n"
    recipe = read_recipe(write(tmp_path, {"next.yml": text}) / "next.yml").resolve().recipe

    model = read_model(origin_of_run("/runs/next/1", recipe.to_settings()), "MODEL").model

    assert export_config(model, 259, as_scorer=False)["max_position_embeddings"] == expected


@pytest.mark.slow
def test_eval_scores_a_folders_test_split_on_the_models_own_length_and_names_its_tokens(
    short_run, in_process, tmp_path
):
    splits = {"train.jsonl": ["seen"], "test.jsonl": ["unseen " * 30]}
    write(
        tmp_path / "data", {"notes.md": "Notes", **{name: encoded(name, own) for name, own in splits.items()}}
    )

    _, shown, notes = in_process("eval", short_run, "data")
    named = json.loads(in_process("eval", short_run, "data/test.jsonl", "--length", 64, "--json")[1])

    assert f"(loss {named['loss']:.4f}) on all 211 tokens" in shown
    assert not undocumented(named, "eval")
    assert (
        "Rows have 64 tokens. Each document starts with <s>, which is not scored, and ends with </s>" in shown
    )
    assert "left out notes.md (in no split); train.jsonl (the split train)" in notes


@pytest.mark.parametrize(
    ("names", "keys", "left_out"),
    [
        (
            ["train.txt", "valid.txt", "test.txt"],
            {},
            "train.txt (the split train); valid.txt (the split validation)",
        ),
        (["train.txt", "dev.txt"], {}, "train.txt (the split train)"),
        (["train.txt", "test.txt"], {"split": "train"}, "test.txt (the split test)"),
        (["web.txt", "dev-docs.txt"], {}, None),
    ],
)
def test_eval_prefers_test_to_validation_unless_a_split_is_named(tmp_path, names, keys, left_out):
    source = Source(files=str(write(tmp_path / "data", dict.fromkeys(names, "text"))), **keys)

    scored = Perplexity(scoring_stream(model_of(make_recipe()), source, 8, is_chat=False), BYTES, Storage())

    assert scored.notes == ([f"SOURCE: left out {left_out}."] if left_out else [])


@pytest.mark.parametrize(
    ("most", "trained", "expected"), [(2048, 2048, 2048), (131_072, None, 1024), (None, None, 1024)]
)
def test_a_default_row_is_long_only_if_the_run_trained_on_such_rows(most, trained, expected):
    assert default_length(model_of(make_recipe(model={"max_length": most})), trained) == expected
