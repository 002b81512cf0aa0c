import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import ROOT
from tests.support.corpus import ALIAS_BOMB
from trainer.spec.errors import RequestError
from trainer.spec.recipe.loader import read_recipe, stored_recipe
from trainer.spec.recipe.overlays import all_keys
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.resuming import check_resumable
from trainer.spec.recipe.yaml_file import parse_yaml

pytestmark = pytest.mark.unit

LLAMA = ROOT / "recipes" / "llama.yml"
BASE = """\
model: {preset: llama-tiny}
data:
  sources:
    - builtin: python-docs
optimizer:
  learning_rate: 3e-4
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, hardware=()):
        (tmp_path / "r.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_recipe(tmp_path / "r.yml", overrides).resolve(hardware).recipe

    return load


def refusal(load, *arguments, **options):
    with pytest.raises(RequestError) as caught:
        load(*arguments, **options)
    return f"{caught.value.message} {caught.value.hint}"


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + BASE.encode(),
        BASE.replace("\n", "\r\n"),
        BASE.replace("\n", "\n\n"),
        BASE.encode("utf-16"),
        "---\n" + BASE.rstrip(),
        BASE.replace("3e-4", "0.0003"),
        BASE.replace("3e-4", "'3E-4'"),
        BASE + "train:\ncheckpoint:\n  # every: 5\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    assert load(saved) == load(BASE)
    assert load(saved).optimizer.learning_rate == 0.0003


@pytest.mark.parametrize("steps", ["1e5", "100_000", "100000.0"])
def test_large_counts_in_usual_notations(load, steps):
    assert load(BASE + f"train: {{steps: {steps}}}").train.steps == 100_000


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            BASE.replace("learning_rate", "learning_rte"),
            ["r.yml:6", "optimizer.learning_rte", "'learning_rate'"],
        ),
        (BASE + "steps: 5", ["r.yml:7", "'train.steps'"]),
        (BASE + "hardwar: {}", ["r.yml:7", "'hardware'"]),
        (BASE + "hardware:\n  v4:\n    trian: {}", ["r.yml:9", "'train'"]),
        (BASE + "hardware:\n  v9: {}", ["r.yml:8", "unknown hardware 'v9'"]),
        (BASE.replace("- builtin", "- bultin"), ["r.yml:4", "data.sources.0.bultin", "'builtin'"]),
        (BASE.replace("tiny", "7B"), ["r.yml:1", "'llama-7b'"]),
        (BASE.replace("3e-4", "fast"), ["r.yml:6", "optimizer.learning_rate", "'fast'"]),
        (BASE.replace("3e-4", ".nan"), ["r.yml:6", "finite"]),
        (BASE + "train: {steps: true}", ["r.yml:7", "should be a number"]),
        (BASE + "train: {steps: 0}", ["r.yml:7", "greater than 0"]),
        (BASE + "mesh: {data: -1, fsdp: -1}", ["r.yml:7", "only one axis"]),
        (BASE + "accelerator: v3-7", ["r.yml:7", "v3-128"]),
        (BASE + "model: {}", ["r.yml:7", "duplicate key"]),
        (BASE + "train: {steps: [1", ["r.yml:7", "invalid YAML"]),
        (BASE + "train:\xa05\nmesh: auto", ["r.yml:8", "no-break spaces"]),
        (BASE + "train:\n\tsteps: 1", ["r.yml:8", "tabs"]),
        (BASE + "tokenizer: !!python/object/apply:os.getcwd []", ["r.yml:7", "invalid YAML"]),
        (BASE + "train: &a {steps: *a}", ["r.yml:7", "its own anchor"]),
        (BASE.encode() + b"# caf\xe9", ["r.yml:7", "UTF-8"]),
        (BASE + "train: " + "[" * 50_000, ["r.yml:7", "limit of 20 levels"]),
        (BASE + "#" * 300_000, ["limit of 256 KiB"]),
        (BASE + "extends: r.yml", ["r.yml:7", "leads back"]),
        (BASE + "extends: gone.yml", ["r.yml:7", "no file"]),
        (BASE.replace("model: {preset: llama-tiny}", ""), ["r.yml", "model: missing"]),
        (BASE.replace("python-docs", "python-docs\n      hf: a/b"), ["r.yml:4", "exactly one of"]),
        ("", ["r.yml", "a recipe is a mapping"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_mistake_is_named_with_its_place(load, text, expected):
    message = refusal(load, text)
    assert all(part in message for part in expected), message


def test_an_alias_bomb_is_refused_before_it_is_expanded(load):
    assert "r.yml:5: more than the limit of 20,000 values" in refusal(load, ALIAS_BOMB)


def test_anchors_and_merge_keys_work(load):
    text = BASE + "hardware:\n  cpu: &small {train: {steps: 7}}\n  gpu: {<<: *small}\n"
    assert load(text, hardware=["gpu"]).train.steps == 7


def test_later_layers_win_mappings_merge_and_lists_are_replaced(load, tmp_path):
    (tmp_path / "base.yml").write_text(BASE + "train: {steps: 1, seed: 1, batch_size: 2, accumulation: 2}")
    text = """
extends: base.yml
train: {steps: 2}
data: {sources: [{hf: a/b}]}
hardware:
  v4-64: {train: {batch_size: 8}}
  v4: {train: {batch_size: 4, seed: 4}}
  cpu: {train: {accumulation: 1}}
"""
    recipe = load(text, "train.seed=5", "data.sources.0.text=body", hardware=["tpu", "v4", "v4-64"])

    train = recipe.train
    assert (train.steps, train.seed, train.batch_size, train.accumulation) == (2, 5, 8, 2)
    assert [(source.hf, source.builtin, source.text) for source in recipe.data.sources] == [
        ("a/b", None, "body")
    ]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.epochs=1", "--set train.epochs: unknown key 'train.epochs'. Did you mean 'data.epochs'?"),
        ("train.step=5", "--set train.step: unknown key 'train.step'. Did you mean 'steps'?"),
        ("train.steps", "expected KEY=VALUE"),
        ("train.steps=[", "--set train.steps:1: invalid YAML"),
        ("train.steps=many", "--set train.steps: train.steps: should be a valid integer"),
        ("data.sources.3.weight=2", "has no item 3"),
        ("data.lanes=5", "64 is not a multiple of data.lanes (5)"),
    ],
)
def test_a_bad_override_is_named(load, override, expected):
    assert expected in refusal(load, BASE, override)


def test_a_relative_path_starts_where_it_was_written(tmp_path, monkeypatch):
    parent = tmp_path / "odd [folder]"
    parent.mkdir()
    (parent / "base.yml").write_text(BASE.replace("builtin: python-docs", "files: '*.txt'"))
    (tmp_path / "r.yml").write_text("extends: odd [folder]/base.yml\ntokenizer: ./words")
    monkeypatch.chdir(tmp_path.parent)

    inherited = read_recipe(tmp_path / "r.yml").resolve().recipe
    overridden = read_recipe(tmp_path / "r.yml", ["data.sources=[{files: a.txt}]"]).resolve().recipe

    assert inherited.data.sources[0].files == f"{tmp_path}/odd [[]folder]/*.txt"
    assert inherited.tokenizer == f"{tmp_path}/words"
    assert overridden.data.sources[0].files == f"{tmp_path.parent}/a.txt"


@pytest.mark.parametrize("hardware", [[], ["cpu"]])
def test_a_resolved_recipe_survives_the_trip_to_a_worker(load, hardware):
    recipe = read_recipe(LLAMA).resolve(hardware).recipe
    assert load(json.dumps(recipe.to_settings())) == recipe


def test_the_shipped_recipe_is_real_and_its_cpu_section_needs_no_network():
    real, rehearsal = (
        read_recipe(LLAMA).resolve(names).recipe for names in (["tpu", "v3", "v3-128"], ["cpu"])
    )

    assert (real.model.preset, real.accelerator, real.data.sources[0].hf) == (
        "llama-7b",
        "v3-128",
        "allenai/c4",
    )
    assert rehearsal.tokenizer == "bytes"
    assert [source.builtin for source in rehearsal.data.sources_by_key.values()] == ["python-docs"]


def test_a_resume_names_the_keys_that_it_cannot_change(load):
    saved = load(BASE)
    check_resumable(
        saved, load(BASE, "train.steps=9", "model.remat=none", "mesh.tensor=2", "optimizer.beta1=0")
    )
    with pytest.raises(RequestError, match=r"model.layers \(2 -> 3\), data.sequence_length \(2048 -> 8\)"):
        check_resumable(saved, load(BASE, "model.layers=3", "data.sequence_length=8"))


PIECES = [
    "a",
    ": ",
    "\n",
    "  ",
    "- ",
    "[",
    "]",
    "{",
    "}",
    ",",
    "&x ",
    "*x",
    "<<",
    "? ",
    "!!int ",
    "!!set ",
    "'",
    '"',
]
PIECES += [
    "1e9",
    "---",
    "%YAML 1.3",
    "2026-13-45",
    "\t",
    "\0",
    "|",
    "0x",
    "!!bool ",
    "!!timestamp ",
    "!!omap ",
]


@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_any_yaml_is_read_or_refused_with_its_name(text):
    try:
        assert all(line >= 1 for line in parse_yaml(text, "r.yml").lines.values())
    except RequestError as error:
        assert error.message.startswith("r.yml")  # noqa: PT017


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**40) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["dim", "hf", "x"]), inner),
    max_leaves=3,
)


@given(st.sampled_from([dotted(key) for key in all_keys()]), VALUES)
def test_any_value_at_any_key_is_kept_or_refused_with_a_place(key, value):
    settings = {"model": {"preset": "llama-tiny"}, "data": {"sources": [{"builtin": "python-docs"}]}}
    try:
        recipe = stored_recipe(settings, "base", [f"{key}={json.dumps(value)}"]).resolve().recipe
    except RequestError as error:
        assert error.message.startswith(("--set", "base"))  # noqa: PT017
    else:
        assert stored_recipe(recipe.to_settings(), "stored").resolve().recipe == recipe


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("weight: -1", "weight: should be a number, 0 or more, or steps with weights"),
        ("weight: 0", "every weight is 0 at step 1"),
        ("text: []", "text: should be a field's name or a list of names"),
        ("encoding: klingon", "encoding: 'klingon' is not a text encoding"),
        ("encoding: base64", "encoding: 'base64' is not a text encoding"),
        ("delimiter: ', '", "delimiter: should be one character"),
        ("quoting: never", "quoting: should be 'minimal', 'all', 'nonnumeric' or 'none'"),
        ("quoting: none", "quoting: applies only to an hf or files source"),
        ("weight: {5: 1}", "weight: has no weight for step 1"),
        ("weight: {1: 1, 9: 0}", "every weight is 0 at step 9"),
        ("keep_probability: 2", "keep_probability: should be a number above 0 and up to 1"),
        ("transform: clean.py", "transform: should be FILE.py:FUNCTION"),
        ("data_files: x", "data_files: applies only to an hf source"),
        ("where: a = 1", "where: expected .* at column 3"),
    ],
)
def test_a_wrong_key_of_a_source_is_named_with_its_line(tmp_path, source, expected):
    (tmp_path / "r.yml").write_text(BASE.replace("python-docs", f"python-docs\n      {source}"))
    with pytest.raises(RequestError, match=rf"r.yml:[345]: data.sources.*{expected}"):
        read_recipe(tmp_path / "r.yml").resolve()


def test_weights_by_step_survive_being_stored_and_are_frozen(tmp_path):
    (tmp_path / "r.yml").write_text(
        BASE.replace("python-docs", "python-docs\n      weight: {1: 2, 1e3: 3e-1}")
    )
    recipe = read_recipe(tmp_path / "r.yml").resolve().recipe
    stored = json.loads(json.dumps(recipe.to_settings()))

    assert [recipe.data.sources[0].weight_at(step) for step in (999, 1000)] == [2, 0.3]
    check_resumable(recipe, stored_recipe(stored, "run", ["data.workers=3"]).resolve().recipe)
    with pytest.raises(RequestError, match=r"data.sources.0.weight"):
        check_resumable(recipe, stored_recipe(stored, "run", ["data.sources.0.weight.7=1"]).resolve().recipe)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.layer=layer.py", "model.layer: should be FILE.py:CLASS"),
        ("model.options.width=2", "model.options: nothing reads them without model.layer"),
        ("train={loss: 'a.py:f', options: {a-b: 1}}", "'a-b' cannot be the name of a Python argument"),
        ("train={loss: 'a.py:f', options: {rate: .nan}}", "train.options.rate: should be a finite number"),
        ("optimizer={name: muon, factory: 'a.py:f'}", "muon cannot go with optimizer.factory"),
        ("model.global_every=6", "means nothing without model.sliding_window"),
        ("requirements=einops", "should be a list"),
        ("requirements=[--index-url=x]", "is not a package"),
        ("requirements=[requirements.txt]", "is not a package"),
        ("requirements=['x @ git+https://secret@example.com/x']", "a URL has a user or a token in it"),
    ],
)
def test_a_wrong_key_of_the_users_own_code_is_refused(recipe, setting, message):
    with pytest.raises(RequestError, match=message) as refusal:
        read_recipe(recipe, [setting]).resolve()
    assert "secret" not in refusal.value.message


def test_requirements_are_read_from_a_file_as_people_save_one(recipe):
    recipe.write_text(recipe.read_text() + "requirements: wanted.txt")
    lines = [
        "# mine",
        "",
        "einops >= 0.8  # pinned",
        "a[b]; python_version < '4'",
        "c @ https://example.com/c.whl#sha256=0",
    ]
    (file := recipe.with_name("wanted.txt")).write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert read_recipe(recipe).resolve().recipe.requirements == ["einops >= 0.8", *lines[3:]]

    file.write_text("einops\n-e .")
    with pytest.raises(RequestError, match=r"wanted\.txt:2: '-e \.' is not a package"):
        read_recipe(recipe).resolve()
