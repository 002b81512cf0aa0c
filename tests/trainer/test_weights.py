"""Published weights in and out, held against transformers."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.buckets import BUCKET, Buckets
from tests.support.cli import ROOT
from tests.support.hub import Hub
from tests.support.meshes import mesh_of
from tests.support.peer import SMOL, TINY, opened, own_outputs, recipe_from
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import BYTES
from trainer.models.abstract_model import AbstractModel
from trainer.models.decoder import PLAIN
from trainer.models.generator import Generator
from trainer.models.sampling import Sampling, choose_token, sample
from trainer.operations.models import generate
from trainer.runtime.cluster import Cluster, Membership
from trainer.spec.errors import UserError
from trainer.spec.recipe.hf_config import export_config, model_keys
from trainer.spec.recipe.loader import read_recipe
from trainer.spec.recipe.model import Model
from trainer.tasks.encodings.examples import EXAMPLE_FIELDS, prompt_fields
from trainer.weights.export import export
from trainer.weights.loading import load_weights
from trainer.weights.vocabulary import rows_needed

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 100, "rope_theta": 500.0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = {"num_hidden_layers": 4, "sliding_window": 5, "sliding_window_pattern": 3, "head_dim": 12}
GEMMA |= {"query_pre_attn_scalar": 7, "rope_theta": 900.0, "rope_local_base_freq": 30.0}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
DENSE, SPARSE = {"data": 2, "fsdp": 2, "tensor": 2}, {"fsdp": 2, "expert": 2, "tensor": 2}
FAMILIES = {
    "llama-2": ("llama", "float16", {"num_key_value_heads": 4}, DENSE),
    # 8 devices trade rows of which no share is whole.
    "llama-3": ("llama", "bfloat16", {"rope_parameters": LLAMA_3, "intermediate_size": 44}, {"fsdp": 8}),
    "mistral": (
        "mistral",
        "float32",
        {"sliding_window": 5, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        DENSE,
    ),
    "qwen-2": ("qwen2", "float32", {"tie_word_embeddings": True}, DENSE),
    "qwen-3": ("qwen3", "float32", {"head_dim": 12}, DENSE),
    "mixtral": ("mixtral", "float32", EXPERTS, SPARSE),
    "qwen-3-moe": ("qwen3_moe", "bfloat16", EXPERTS | {"moe_intermediate_size": 16, "head_dim": 16}, SPARSE),
    "gemma-3": ("gemma3_text", "float32", GEMMA, DENSE),
    "smollm-3": ("smollm3", "float32", {"num_hidden_layers": 5, "pad_token_id": None}, DENSE),
    "olmo-2": ("olmo2", "float32", {}, DENSE),
}
IDS = np.random.default_rng(0).integers(256, size=(8, 24))


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def loaded(origin, mesh):
    model = AbstractModel(recipe_from(origin).model, 259, PLAIN, "float32", mesh_of(**mesh))
    return model, load_weights(model, Storage(), Cluster(Membership()))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.long_except("llama-3", "mixtral", "gemma")
def test_each_family_gives_transformers_logits_and_greedy_tokens_and_exports_its_own_tensors(
    peer, tmp_path, name
):
    family, dtype, options, mesh = FAMILIES[name]
    folder = peer.make(tmp_path / "in", family, dtype, **options)
    expected = peer.logits(folder, IDS)

    model, weights = loaded(folder, mesh)

    np.testing.assert_allclose(own_outputs(model, weights, IDS), expected, atol=1e-4, rtol=0)
    prompts = [row[: 3 + number].tolist() for number, row in enumerate(IDS)]
    fields = dict(zip(EXAMPLE_FIELDS, np.stack([prompt_fields(ids, 10) for ids in prompts], 1), strict=True))
    with jax.set_mesh(model.mesh):
        run = jax.jit(
            lambda w: sample(model.bind(w), fields, np.array([258]), jax.random.key(0), Sampling(12, 0))
        )
        tokens, lengths = jax.device_get(run(weights))
    for row in (0, 7):
        assert tokens[row, : lengths[row]].tolist() == peer("greedy", folder, prompts[row], 12)
    alone = opened(folder, tokenizer="bytes")
    written = Generator(alone.model, alone.load()).generate(prompts[7], [258], 0, Sampling(12, 0))
    assert list(written) == tokens[7, : lengths[7]].tolist()

    export(alone, str(tmp_path / "out"), dtype, shard_bytes=40_000)
    before, after = tensors_in(folder), tensors_in(tmp_path / "out")
    assert {name: (each.shape, each.dtype, each.tobytes()) for name, each in after.items()} == {
        name: (each.shape, each.dtype, each.tobytes()) for name, each in before.items()
    }
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == family
    np.testing.assert_array_equal(peer.logits(tmp_path / "out", IDS), expected)


@pytest.mark.slow
def test_the_text_model_is_taken_from_a_gemma_3_that_also_sees_images(peer, tmp_path):
    images = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    options = {"text_config": TINY | GEMMA, "vision_config": images | {"image_size": 8, "patch_size": 4}}
    peer("make", tmp_path, "gemma3", "float32", options | {"mm_tokens_per_image": 4})

    np.testing.assert_allclose(own_outputs(*loaded(tmp_path, {}), IDS), peer.logits(tmp_path, IDS), atol=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {},  # as the published 4B has it: the rest is left to transformers' defaults
        {"num_hidden_layers": 5},
        {"sliding_window_pattern": 1},
        {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    ],
    ids=str,
)
def test_a_gemma_3_config_means_what_it_does_in_transformers_also_once_exported(peer, changes):
    config = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    config |= {
        "num_hidden_layers": 34,
        "sliding_window": 1024,
        "rope_scaling": GEMMA["rope_scaling"],
    } | changes

    model = Model.model_validate(model_keys({"model_type": "gemma3", "text_config": config}, "config.json"))

    assert peer("gemma_layers", export_config(model, model.vocab_size, as_scorer=False)) == peer(
        "gemma_layers", config
    )
    if not changes:
        preset = export_config(Model.model_validate({"preset": "gemma3-4b"}), 262_208, as_scorer=False)
        assert peer("gemma_layers", preset) == peer("gemma_layers", config)


def test_a_special_token_past_the_embedding_grows_it_unless_it_is_named_and_unused():
    def rows(name, trains="all", **changes):
        special, named = {**BYTES.special_tokens, 259: "<new>"}, {**BYTES.special_by_name, name: "<new>"}
        keys = {"vocab_size": 260, "special_tokens": special, "special_by_name": named} | changes
        return rows_needed(259, replace(BYTES, **keys), "gemma", trains)

    assert rows("image_token") == rows("pad_token", "adapters") == 259
    assert rows("pad_token") == 260
    for used in ({"chat_template": "<new>"}, {"stop_ids": (259,)}, {"special_by_name": {}}):
        assert rows("image_token", **used) == 260
    with pytest.raises(UserError, match=r"smaller than the tokenizer's 260 .* added tokens"):
        rows("image_token", special_tokens=BYTES.special_tokens)


@pytest.mark.slow
@pytest.mark.long
def test_the_real_smollm2_gives_transformers_logits_and_text(peer):
    chat = [{"role": "user", "content": "What is the capital of Norway?"}]
    smol, ids = opened(SMOL), peer("encode", SMOL, chat, True)

    np.testing.assert_allclose(
        own_outputs(smol.model, smol.load(), [ids]), peer.logits(SMOL, [ids]), atol=1e-3
    )
    answer = generate(smol, chat, 0, Sampling(24, 0))
    assert answer["ids"] == peer("greedy", SMOL, ids, 24)
    assert "Oslo" in answer["text"] == peer("decode", SMOL, answer["ids"])


@pytest.mark.parametrize(
    ("rules", "shares"),
    [
        (Sampling(1, 1), [0.15, 0.5, 0.05, 0.3]),
        (Sampling(1, 0.5), np.array([0.15, 0.5, 0.05, 0.3]) ** 2 / 0.365),
        (Sampling(1, 1, top_p=0.7), [0, 0.625, 0, 0.375]),
        (Sampling(1, 1, top_p=1e-9), [0, 1, 0, 0]),
        (Sampling(1, 1e-30), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_temperature_and_top_p_say(rules, shares):
    drawn = choose_token(np.tile(np.log([0.15, 0.5, 0.05, 0.3]), (20_000, 1)), jax.random.key(0), rules)
    assert np.bincount(drawn, minlength=4) / 20_000 == pytest.approx(shares, abs=0.01)


@pytest.fixture(scope="module")
def sound(peer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    export(opened(peer.make(folder / "made"), tokenizer="bytes"), str(folder / "model"), None, 1 << 30)
    return folder / "model"


def with_config(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps(config))

    return change


def with_tensors(changes):
    def change(folder):
        tensors = tensors_in(folder) | changes
        save_file(
            {name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors"
        )

    return change


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-10])


SPOILED = {
    'architecture "gpt2" is not supported': with_config(model_type="gpt2"),
    'rope_type = "yarn" is not supported': with_config(rope_scaling={"type": "yarn", "factor": 4}),
    "attention_bias = true is not supported": with_config(attention_bias=True),
    'hidden_act = "mish"': with_config(hidden_act="mish"),
    "final_logit_softcapping = 30": with_config(model_type="gemma3_text", final_logit_softcapping=30),
    "uneven distances": with_config(
        model_type="gemma3_text", layer_types=["full_attention", "sliding_attention"]
    ),
    "quantization_config = ": with_config(quantization_config={"bits": 4}),
    "only some layers": with_config(model_type="qwen2", use_sliding_window=True, max_window_layers=1),
    "config.json:1: ": lambda folder: (folder / "config.json").write_text("{,"),
    "lacks model.norm.weight": with_tensors({"model.norm.weight": None}),
    "no place for model.layers.0.self_attn.q_proj.bias": with_tensors(
        {"model.layers.0.self_attn.q_proj.bias": np.ones(32)}
    ),
    r"other shapes for .*\(\[32, 48\], not \[32, 64\]\)": with_config(intermediate_size=64),
    "lacks lm_head.weight": with_tensors({"lm_head.weight": None}),
    "holds the tensor model.norm.weight twice": with_tensors({"norm.weight": np.ones(32)}),
    "of the type I8": with_tensors({"model.norm.weight": np.ones(32, np.int8)}),
    "cut short": cut_short,
    "only a pickle": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "has 259 rows, and its config says 200": with_config(vocab_size=200),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", SPOILED)
def test_weights_that_would_be_wrong_are_refused(sound, tmp_path, message):
    SPOILED[message](folder := shutil.copytree(sound, tmp_path / "model"))
    with pytest.raises(UserError, match=message) as refusal:
        opened(folder).load()
    assert refusal.value.exit_status == 2


@pytest.mark.slow
def test_a_recipe_may_scale_the_rope_of_a_model_and_may_not_resize_it(sound):
    assert recipe_from(sound, model={"from": str(sound), "rope_theta": 5e5}).model.rope_theta == 5e5
    for keys, message in (({"layers": 3}, "model.layers: is 3"), ({"preset": "llama-7b"}, "cannot go with")):
        with pytest.raises(UserError, match=message):
            recipe_from(sound, model={"from": str(sound), **keys})


@pytest.mark.slow
def test_a_model_goes_to_a_bucket_and_comes_back(podctl, sound):
    with Buckets() as store:
        podctl.variables["STORAGE_EMULATOR_HOST"] = store.url
        podctl("export", sound, f"gs://{BUCKET}/model")
        podctl("export", f"gs://{BUCKET}/model", "back")
    assert (podctl.folder / "back/model.safetensors").read_bytes() == (
        sound / "model.safetensors"
    ).read_bytes()


def test_a_gated_or_misspelt_model_is_refused_before_anything_starts(podctl):
    with Hub(token="secret", models={"demo/gated": {}}) as hub:
        podctl.variables["HF_ENDPOINT"] = hub.url
        launch = ["launch", "sft", "--pod", "local", "--set"]
        assert "gated, and HF_TOKEN is not set" in podctl.fails(2, *launch, "model.from=demo/gated")
        assert "is not on the Hub" in podctl.fails(2, "generate", "demo/gatde", "a")
    assert podctl.json("runs", "--json") == []


def test_weights_take_the_place_of_a_recipes_preset_and_tokenizer(peer, tmp_path):
    made = peer.make(tmp_path / "made")
    recipe = read_recipe(ROOT / "recipes/llama.yml", [f"model.from={made}"]).resolve().recipe
    assert (recipe.model.dim, recipe.tokenizer) == (32, str(made))
