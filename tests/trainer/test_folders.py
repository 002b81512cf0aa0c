"""A folder loads as transformers and peft load it, however it was saved."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
import yaml
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file, save_file

from podctl.deploy.bundle import user_files
from podctl.deploy.launched_files import NO_LAUNCHED_FILES
from tests.support.cli import ROOT
from tests.support.corpus import make_recipe
from tests.support.hub import Hub
from tests.support.meshes import mesh_of
from tests.support.peer import opened, own_outputs, recipe_from, started_peer
from tests.support.training import prepared_here, train_here
from trainer.data.sources.model_files import ModelFiles
from trainer.data.sources.storage import Storage
from trainer.models.abstract_model import AbstractModel
from trainer.models.decoder import PLAIN, Variant
from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.heartbeat import Heartbeat
from trainer.spec.errors import UserError
from trainer.spec.events import EventWriter
from trainer.spec.recipe.loader import read_model, read_recipe
from trainer.spec.recipe.origins import Finder, find_origin, origin_of_run
from trainer.spec.recipe.parts import ModelSpec
from trainer.training.report import Reporter
from trainer.training.start import RunSetup
from trainer.weights import virtual
from trainer.weights.export import export
from trainer.weights.folder import PublishedModel
from trainer.weights.loading import load_weights
from trainer.weights.opened import InferenceModel

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(256, size=(4, 12))
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED = {"tie_word_embeddings": True}


@pytest.fixture(scope="module")
def peer():
    with started_peer(ROOT / "tests/support/folder_peer.py") as started:
        yield started


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """A table is read in several blocks, as a real one is."""
    monkeypatch.setattr(virtual, "_BYTES_AT_ONCE", 100 * 32 * 4)


def write_tokenizer(folder, added=(), special=()):
    """It has 259 tokens before the added ones."""
    words = [*(f"w{number}" for number in range(256)), "<pad>", "<s>", "</s>"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[256:])
    tokenizer.add_tokens(list(added))
    tokenizer.add_special_tokens(list(special))
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def made(peer, folder, family="llama", **options):
    return write_tokenizer(peer.make(folder, family, **options))


def named(origin):
    """Open it as `generate`, `eval` and `export` do."""
    found = (
        origin
        if hasattr(origin, "tokenizer")
        else find_origin(str(origin), Path.cwd(), Finder(lambda _: None))
    )
    return InferenceModel.of(read_model(found, "MODEL"), Storage())


def outputs_of(model):
    return own_outputs(model.model, model.load(), IDS)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("stored", ["only the head", "no prefix", "both", "a head whose last rows differ"])
def test_tied_weights_load_as_in_transformers_and_export_so(peer, tmp_path, stored):
    folder = made(peer, tmp_path / "in", has_head=stored != "no prefix", **TIED)
    if stored != "no prefix":
        tensors = load_file(folder / "model.safetensors")
        tensors[HEAD] = tensors.pop(EMBEDDING) if stored == "only the head" else tensors[EMBEDDING].copy()
        tensors[HEAD][-8:] += stored.endswith("differ")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    expected, model = peer.logits(folder, IDS), named(folder)

    assert model.model.settings.tied_embeddings != stored.endswith("differ")
    np.testing.assert_allclose(outputs_of(model), expected, atol=1e-3)
    export(model, str(tmp_path / "out"), None, 1 << 30)
    np.testing.assert_array_equal(peer.logits(tmp_path / "out", IDS), expected)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen2_moe"])
def test_fused_experts_load_onto_a_mesh_with_no_byte_read_twice(peer, tmp_path, monkeypatch, family):
    options = {"num_local_experts" if family == "mixtral" else "num_experts": 4, "num_experts_per_tok": 2}
    options |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "is_fused": True}
    folder = made(peer, tmp_path, family, **options)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(folder / "model.safetensors")
    lengths, read = [], ModelFiles.read
    monkeypatch.setattr(
        ModelFiles, "read", lambda *given: lengths.append(given[3] - given[2]) or read(*given)
    )
    model = AbstractModel(
        recipe_from(folder).model, 259, PLAIN, "float32", mesh_of(fsdp=2, expert=2, tensor=2)
    )

    weights = load_weights(model, Storage(), Cluster(Membership()))

    assert sum(lengths) == sum(
        (folder / name).stat().st_size for name in ("config.json", "model.safetensors")
    )
    np.testing.assert_allclose(own_outputs(model, weights, IDS), peer.logits(folder, IDS), atol=1e-3)
    tensors = PublishedModel(model.settings, Storage(), Cluster(Membership())).tensors
    lengths.clear()
    tensors[max(name for name in tensors if ".experts.3." in name)].rows(2, 5)
    assert lengths == [3 * 32 * 4]


@pytest.mark.slow
def test_the_family_that_a_recipe_wants_for_its_export_does_not_change_how_weights_load(peer, tmp_path):
    folder = made(peer, tmp_path)
    model = opened(folder, tokenizer="bytes", model={"from": str(folder), "family": "cohere2_moe"})
    np.testing.assert_allclose(
        own_outputs(model.model, model.load(), IDS), peer.logits(folder, IDS), atol=1e-3
    )


@pytest.fixture(scope="module")
def bases(peer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return {
        is_tied: made(peer, folder / str(is_tied), tie_word_embeddings=is_tied) for is_tied in (False, True)
    }


LORA = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
TABLES = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
PATTERNS = {"rank_pattern": {"layers.1.*q_proj": 2, "proj": 9}, "alpha_pattern": {"down_proj": 3}}
# Each has its options, whether its base is tied, whether the result is, and the rows that it was resized to.
ADAPTERS = {
    "rslora and patterns": ({"use_rslora": True, **PATTERNS}, True, True, None),
    "dora on all": (
        {"use_dora": True, "target_modules": "all-linear", "task_type": None},
        False,
        False,
        None,
    ),
    "dora on the tables": ({"use_dora": True, **TABLES}, False, False, None),
    "the tied tables": (TABLES, True, False, None),
    "a saved embedding and norms": ({"modules_to_save": ["embed_tokens", "norm"]}, True, False, None),
    "saved tables that stay tied": (
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        True,
        True,
        None,
    ),
    "adapted tables that stay tied": (
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        True,
        True,
        None,
    ),
    "a resized base": ({}, True, True, 264),
    "a resized base with a saved head": ({"modules_to_save": ["lm_head"]}, True, False, 264),
    "a resized and adapted embedding": ({"target_modules": ["embed_tokens"]}, True, False, 264),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_pefts_logits(peer, bases, tmp_path, name):
    options, is_base_tied, is_tied, rows = ADAPTERS[name]
    expected = peer("adapt", bases[is_base_tied], tmp_path / "in", LORA | options, IDS.tolist(), rows)

    export(model := named(tmp_path / "in"), str(tmp_path / "out"), None, 1 << 30)

    assert model.model.settings.tied_embeddings == is_tied
    np.testing.assert_allclose(peer.logits(tmp_path / "out", IDS), expected, atol=1e-3)


OTHER_FAMILIES = {
    "gemma3_text": ({"head_dim": 8}, ["embed_tokens", "up_proj"]),  # It scales its embedding.
    "mixtral": ({"num_local_experts": 4, "is_fused": True}, ["q_proj", "o_proj"]),
}


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_an_adapter_gives_pefts_logits_in_other_families(peer, tmp_path, family):
    options, targets = OTHER_FAMILIES[family]
    base = made(peer, tmp_path / "base", family, **options)
    expected = peer("adapt", base, tmp_path / "in", LORA | {"target_modules": targets}, IDS.tolist())
    np.testing.assert_allclose(outputs_of(named(tmp_path / "in")), expected, atol=1e-3)


def test_an_adapter_of_fused_experts_is_refused(peer, tmp_path):
    base = made(peer, tmp_path / "base", "mixtral", num_local_experts=4)
    peer("adapt", base, tmp_path / "in", LORA | {"target_modules": "all-linear"}, IDS.tolist())
    with pytest.raises(UserError, match="target_parameters"):
        named(tmp_path / "in")


def test_an_adapter_that_scores_texts_is_a_reward_model(peer, bases, tmp_path):
    expected = peer("adapt", bases[False], tmp_path, LORA | {"task_type": "SEQ_CLS"}, IDS.tolist())
    np.testing.assert_allclose(outputs_of(named(tmp_path))[:, -1:], expected, atol=1e-3)


@pytest.fixture(scope="module")
def adapter(peer, bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, peer("adapt", bases[False], folder, LORA | {"use_dora": True}, IDS.tolist())


def test_an_adapter_beside_its_base_is_applied_on_any_mesh(bases, adapter, tmp_path):
    for folder in (bases[False], adapter[0]):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/gone")
    model = AbstractModel(recipe_from(tmp_path).model, 259, PLAIN, "float32", mesh_of(fsdp=4, tensor=2))

    weights = load_weights(model, Storage(), Cluster(Membership()))

    np.testing.assert_allclose(own_outputs(model, weights, IDS), adapter[1], atol=1e-3)


def test_an_adapters_base_and_tokenizer_are_found_and_pinned(bases, adapter, tmp_path):
    folder, base = (
        shutil.copytree(adapter[0], tmp_path / "out/adapter"),
        shutil.copytree(bases[False], tmp_path / "base"),
    )
    shutil.copy(base / "config.json", folder)  # Some trainers leave it there, with no weights.
    edit_json(folder / "adapter_config.json", base_model_name_or_path="./base")

    def found(**keys):
        recipe = recipe_from(folder, model={"from": str(folder), **keys})
        return recipe.model.base, recipe.tokenizer

    assert found() == (str(base), str(base))
    write_tokenizer(folder)
    assert found(base=str(bases[True])) == (str(bases[True]), str(folder))
    with pytest.raises(UserError, match=r"model\.base: needs a PEFT adapter"):
        recipe_from(base, model={"from": str(base), "base": str(base)})
    with pytest.raises(UserError, match=r"model\.base: .* is a run or an adapter"):
        found(base=str(adapter[0]))


def test_an_adapter_on_the_hub_loads_with_its_base_there(podctl, bases, adapter):
    def files_of(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    config = json.loads((adapter[0] / "adapter_config.json").read_text()) | {
        "base_model_name_or_path": "demo/base"
    }
    models = {"demo/base": files_of(bases[False]), "demo/lora": files_of(adapter[0])}
    models["demo/lora"]["adapter_config.json"] = json.dumps(config).encode()
    with Hub(models=models) as hub:
        podctl.variables["HF_ENDPOINT"] = hub.url
        podctl("export", "demo/lora", "out")
    np.testing.assert_allclose(outputs_of(named(podctl.folder / "out")), adapter[1], atol=1e-3)


REFUSED = {
    'peft_type = "IA3" is not': {"peft_type": "IA3"},
    'task_type = "TOKEN_CLS" is not': {"task_type": "TOKEN_CLS"},
    'init_lora_weights = "pissa" is not': {"init_lora_weights": "pissa"},
    "lora_bias = true is not": {"lora_bias": True},
    "layer_replication = ": {"layer_replication": [[0, 2]]},
    "target_parameters = ": {"target_parameters": ["experts.down_proj"]},
    "trainable_token_indices = ": {"trainable_token_indices": [3]},
    "of_a_later_peft = 1 is not": {"of_a_later_peft": 1},
    "r: Input should be greater than 0": {"r": 0},
    "no regular expression": {"rank_pattern": {"(": 2}},
    r"lora_A is \(4, \d+\), .* should be \(5, ": {"r": 5},
    "lora_magnitude_vector is .* should be absent": {"use_dora": False},
    "names no base": {"base_model_name_or_path": None},
    "the base of the adapter .* /gone holds neither": {"base_model_name_or_path": "/gone"},
    r"only a pickle \(adapter_model.bin\)": {},
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_adapter_that_would_be_wrong_is_refused_by_name(adapter, tmp_path, message):
    edit_json(shutil.copytree(adapter[0], tmp_path / "a") / "adapter_config.json", **REFUSED[message])
    if "pickle" in message:
        (tmp_path / "a/adapter_model.safetensors").rename(tmp_path / "a/adapter_model.bin")
    with pytest.raises(UserError, match=message) as refusal:
        named(tmp_path / "a")
    assert refusal.value.exit_status == 2
    assert refusal.value.hint


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "o_proj"]], ids=str)
def test_lora_adapts_the_matrices_that_peft_does_and_starts_as_it_does(peer, bases, targets):
    recipe = recipe_from(bases[False], lora={"rank": 64, "targets": targets})
    weights = flatten_dict(
        AbstractModel(recipe.model, 259, Variant.of(recipe), "float32", mesh_of()).initialize(0)
    )
    names = {"query": "q", "key": "k", "value": "v", "output": "o"}
    ours = {path[-2].removesuffix("_adapter"): leaf[0] for path, leaf in weights.items() if path[-1] == "a"}
    ours = {f"{names.get(name, name)}_proj": start for name, start in ours.items()}

    theirs = peer("lora_start", bases[False], targets)

    assert ours.keys() == theirs.keys()
    for name, start in theirs.items():
        assert np.abs(ours[name]).max() == pytest.approx(np.abs(start).max(), rel=0.01)
        assert np.std(ours[name]) == pytest.approx(np.std(start), rel=0.06)
    with pytest.raises(UserError, match="'lm_head' cannot get an adapter"):
        make_recipe(lora={"targets": ["lm_head"]})


@pytest.mark.parametrize("generation", [None, {"eos_token_id": [9, 257], "top_k": 5}], ids=str)
def test_end_tokens_come_from_where_transformers_takes_them(peer, bases, tmp_path, generation):
    folder = shutil.copytree(bases[False], tmp_path / "in")
    edit_json(folder / "config.json", eos_token_id=[7, 256])
    (folder / "generation_config.json").unlink()
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    plain, special = peer("end_tokens", folder)

    assert named(folder).tokenizer.stop_ids == (258, plain, special)
    recipe = recipe_from(folder, tokenizer="bytes", generation_config={"temperature": 0.5})
    assert recipe.generation_config.items() >= {"temperature": 0.5, **(generation or {})}.items()
    spec = read_model(find_origin(str(folder), tmp_path, Finder()), "MODEL").model_copy(
        update={"tokenizer": "bytes"}
    )
    assert InferenceModel.of(spec, Storage()).tokenizer.stop_ids == (258, special)


def write_recipe(folder, **keys):
    (folder / "a.jsonl").write_text((json.dumps({"text": "w1 new0 w2 new1"}) + "\n") * 64)
    settings = {"data": {"sources": [{"files": "a.jsonl"}], "sequence_length": 16}}
    settings["train"] = {"steps": 1, "batch_size": 2, "precision": "float32"}
    settings["optimizer"] = {"learning_rate": 1e-7, "warmup_steps": 0}
    (folder / "recipe.yml").write_text(yaml.safe_dump(settings | keys))
    return folder / "recipe.yml"


def tables_of(model, folder):
    export(model, str(folder), None, 1 << 30)
    return [load_file(folder / "model.safetensors")[name] for name in (EMBEDDING, HEAD)]


def assert_grown(tables, old_tables, rows):
    for table, old in zip(tables, old_tables, strict=True):
        np.testing.assert_allclose(table, [*old, *[old.mean(0)] * (rows - len(old))], atol=1e-5)


def test_new_tokens_grow_a_model_that_is_then_resumed_branched_exported_and_grown_again(
    peer, bases, tmp_path
):
    base, words = shutil.copytree(bases[False], tmp_path / "base"), [f"new{number}" for number in range(300)]
    edit_json(base / "config.json", **TIED)  # Its head differs, so this is settled too.
    write_tokenizer(tmp_path / "few", words[:2], ["<turn>"])
    path = write_recipe(tmp_path, model={"from": "base"}, tokenizer="few")
    old = [load_file(base / "model.safetensors")[name] for name in (EMBEDDING, HEAD)]

    assert "LoRA would leave the new rows untrained" in train_here(path, "lora", "lora={}").error.message
    assert train_here(path, "first", devices=2).steps == [1]
    (base / "model.safetensors").unlink()
    resumed = train_here(path, "first", "train.steps=2")
    assert resumed.of("start", "vocab_size") == {1: 262}
    assert train_here(
        path, "branch", "train.steps=2", f"checkpoint.branch_from={tmp_path}/first/1"
    ).steps == [2]

    # A run's record has the recipe as it was launched, with the sizes of the config.
    launched = read_recipe(path).resolve().recipe.to_settings()
    assert_grown(
        first := tables_of(named(origin_of_run(f"{tmp_path}/branch/2", launched)), tmp_path / "a"), old, 262
    )
    assert peer.logits(tmp_path / "a", [[259, 261]]).shape == (1, 2, 262)
    write_tokenizer(tmp_path / "many", words)
    assert train_here(
        path, "second", f"model.from={tmp_path}/branch", f"tokenizer={tmp_path}/many", devices=2
    ).steps == [1]
    assert_grown(tables_of(named(tmp_path / "second"), tmp_path / "b"), first, 559)


def test_a_run_that_samples_stops_at_its_models_end_tokens(bases, tmp_path):
    edit_json(shutil.copytree(bases[False], tmp_path / "base") / "generation_config.json", eos_token_id=257)
    path = write_recipe(tmp_path, model={"from": "base"}, tokenizer="bytes")
    setup = RunSetup(
        read_recipe(path).resolve().recipe, str(tmp_path / "run"), None, "never", jax.devices()[:1]
    )

    with prepared_here(setup, Cluster(Membership()), Reporter(EventWriter(None), Heartbeat())) as run:
        assert run.pipeline.tokenizer.stop_ids == (258, 257)


def test_a_launch_sends_an_adapters_base_to_the_workers(tmp_path, bases, adapter):
    base = shutil.copytree(bases[False], tmp_path / "base")
    shutil.copytree(adapter[0], tmp_path / "adapter")
    path = write_recipe(tmp_path, model={"from": "adapter", "base": "base"})

    sent = user_files(read_recipe(path).resolve().files, None, NO_LAUNCHED_FILES, with_weights=True)
    staged = tmp_path / "staged"
    for name, source in sent.items():
        Path(f"{staged}{name}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, f"{staged}{name}")
    spec = ModelSpec(
        model=read_recipe(path).resolve().recipe.model,
        tokenizer=str(base),
        chat_template=None,
        is_scorer=False,
    )
    for folder in ("base", "adapter"):
        shutil.rmtree(tmp_path / folder)

    np.testing.assert_allclose(
        outputs_of(InferenceModel.of(spec, Storage(str(staged)))), adapter[1], atol=1e-3
    )


def test_a_launch_grows_a_model_and_refuses_to_under_lora_before_anything_starts(podctl, bases):
    write_tokenizer(podctl.folder / "few", ["new0", "new1"])
    path = write_recipe(podctl.folder, model={"from": str(bases[False])}, tokenizer="few")
    launch = ["launch", path, "--pod", "local:1", "--name", "grown"]

    assert "--set lora=null" in podctl.fails(2, *launch, "--set", "lora={}")
    assert podctl.json("runs", "--json") == []
    podctl(*launch)
    podctl("export", "grown", "out")

    assert json.loads((podctl.folder / "out/config.json").read_text())["vocab_size"] == 261
