"""Exports of a run's checkpoint: every architecture, and each way to be cut off."""

import json
import shutil
import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from tests.support.buckets import BUCKET, Buckets
from tests.support.chaos import damage
from tests.support.checkpoints import save_random_model
from tests.support.cli import ROOT, on_a_small_disk, write
from tests.support.peer import opened, own_outputs
from trainer.checkpoints.integrity import checksum_of_part, inspect_state
from trainer.spec.errors import UserError
from trainer.spec.families import FAMILIES
from trainer.weights.export import export
from trainer.weights.export_folder import MARKER

SHARED, SCALED = {"experts": 4, "shared_experts": 2}, {"type": "llama3", "factor": 8}
SCALED |= {"original_max_position_embeddings": 100}
ROPE = {"rope_scaling": SCALED, "rope_theta": 500, "norm_epsilon": 0.01}
ODD = SHARED | {"parallel_block": True, "qkv_bias": True, "qk_norm": True, "sliding_window": 5}
LOCAL = {"layers": 3, "sliding_window": 5, "global_every": 2}
GEMMA = (
    FAMILIES["gemma3_text"].options
    | LOCAL
    | {"activation": "gelu_tanh", "local_rope_theta": 30, "attention_scale": 0.2}
)
ARCHITECTURES = {
    "gemma": ("Gemma3", GEMMA | ROPE),
    "every one of gemma's": (
        "Podctl",
        GEMMA | ROPE | SHARED | {"activation": "relu2", "attention_scale": 0.3},
    ),
    "local layers, in parallel": ("Podctl", LOCAL | {"parallel_block": True, "post_norms": True}),
    "smollm": ("SmolLM3", {"nope_every": 2, **ROPE}),
    "olmo": ("Olmo2", {"reordered_norms": True, "qk_norm": True, "tied_embeddings": True}),
    "olmo's norms without rope": (
        "Podctl",
        LOCAL | {"reordered_norms": True, "qk_norm": True, "nope_every": 3},
    ),
    "geglu": ("Llama", {"activation": "gelu"}),
    "reglu experts": ("Mixtral", {"activation": "relu", "experts": 4}),
    "palm": ("Cohere2Moe", {"parallel_block": True, "kv_heads": 1, "tied_embeddings": True}),
    "palm, windowed": ("Cohere2Moe", {"parallel_block": True, "sliding_window": 5, **ROPE}),
    "shared experts": ("Qwen2Moe", SHARED | {"sliding_window": 5, **ROPE}),
    "one expert a token": ("Qwen2Moe", {"experts": 4, "experts_per_token": 1, "qkv_bias": True}),
    "everything": ("Podctl", ODD | {"head_dim": 12, **ROPE}),
    "biases and norms": ("Podctl", {"qkv_bias": True, "qk_norm": True, "tied_embeddings": True}),
    "parallel experts": ("Podctl", {"parallel_block": True, "experts": 4, "normalize_gates": False}),
}
IDS = np.random.default_rng(0).integers(256, size=(2, 24))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.long_except("everything")
def test_every_architecture_gives_our_logits_in_transformers_and_comes_back(peer, tmp_path, name):
    prefix, model = ARCHITECTURES[name]
    run = opened(save_random_model(tmp_path / "run", model=model, lora={"rank": 2}))
    ours = own_outputs(run.model, run.load(), IDS)

    made = export(run, str(tmp_path / "out"), "float32", 40_000)

    assert (made["architecture"], made["has_own_code"]) == (f"{prefix}ForCausalLM", prefix == "Podctl")
    np.testing.assert_allclose(peer.logits(tmp_path / "out", IDS), ours, atol=1e-3)
    prompt = IDS[0, :8].tolist()
    written = peer("greedy", tmp_path / "out", prompt, 6)  # through transformers' KV cache
    assert peer.logits(tmp_path / "out", [prompt + written])[0, 7:-1].argmax(-1).tolist() == written
    assert peer("encode", tmp_path / "out", "før") == [257, *"før".encode()]
    back = opened(tmp_path / "out")
    np.testing.assert_allclose(own_outputs(back.model, back.load(), IDS), ours, atol=1e-3)
    export(back, str(tmp_path / "again"), "float32", 40_000)
    first, second = contents(tmp_path / "out"), contents(tmp_path / "again")
    assert [name for name in first if first[name] != second[name] and "tokenizer" not in name] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [{"parallel_block": True}, SHARED, GEMMA], ids=["parallel", "experts", "gemma"]
)
def test_a_reward_model_of_each_kind_gives_its_score(peer, tmp_path, model):
    pairs = [{"files": "pairs.jsonl"}]
    run = opened(
        save_random_model(tmp_path / "run", sources=pairs, task="reward", model=model), task="reward"
    )
    export(run, str(tmp_path / "out"), "float32", 1 << 30)
    ours = own_outputs(run.model, run.load(), IDS)[0, -1]
    assert peer("score", tmp_path / "out", IDS[0].tolist()) == pytest.approx(ours, abs=1e-3)


@pytest.mark.slow
def test_published_models_that_only_share_a_name_with_ours_are_refused(peer, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    qwen = peer.make(tmp_path / "qwen", "qwen2_moe", **experts, shared_expert_intermediate_size=32)
    with pytest.raises(UserError, match="gated shared expert"):
        opened(qwen, tokenizer="bytes").load()
    with pytest.raises(UserError, match="LayerNorm"):
        opened(peer.make(tmp_path / "cohere", "cohere2_moe", head_dim=8), tokenizer="bytes")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3", "10-factory", "11"])
@pytest.mark.long_except("3", "10")
def test_a_checkpoint_of_every_version_is_exported(tmp_path, version):
    shutil.copytree(ROOT / f"tests/formats/checkpoint-{version}/checkpoints/sample", tmp_path / "run")
    run = opened(tmp_path / "run")
    export(run, str(tmp_path / "out"), "float32", 1 << 30)
    back = opened(tmp_path / "out")
    expected = own_outputs(run.model, run.load(), IDS)
    np.testing.assert_allclose(own_outputs(back.model, back.load(), IDS), expected, atol=1e-4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Of 10 MiB, saved from several devices."""
    model = {"dim": 256, "layers": 3, "ffn_dim": 512, "vocab_size": 2100}
    return save_random_model(tmp_path_factory.mktemp("run"), {"fsdp": 2, "tensor": 2}, model=model)


@pytest.fixture(scope="module")
def whole(run, tmp_path_factory):
    export(opened(run), str(out := tmp_path_factory.mktemp("whole")), "float32", 1 << 20)
    return contents(out)


def test_no_chunk_spans_two_layers_and_the_export_has_every_value(run, whole, tmp_path):
    weights = opened(run).load()
    store = {"driver": "ocdbt", "base": f"file://{run}/1/weights/", "path": "layers.feed_forward.up"}
    assert (
        tensorstore.open({"driver": "zarr", "kvstore": store}).result().chunk_layout.read_chunk.shape[0] == 1
    )

    files = write(tmp_path, whole).glob("*.safetensors")
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}

    np.testing.assert_array_equal(tensors["lm_head.weight"], weights["unembedding"].T[:2100])
    up = weights["layers"]["feed_forward"]["up"]
    np.testing.assert_array_equal(tensors["model.layers.2.mlp.up_proj.weight"], up[2].T)


@given(st.integers(0, 150_000))
def test_the_checksums_of_two_parts_add_up_to_the_devices(cut):
    values = np.random.default_rng(0).standard_normal(150_000, np.float32)
    parts = checksum_of_part(values[:cut], 0) + checksum_of_part(values[cut:], cut)
    on_devices = inspect_state({"all": jnp.asarray(values).reshape(3, -1)}).checksums["all"]
    assert parts % 2**32 == on_devices


def cut_off(model, out, share, **changes):
    def interrupt(done, total):
        if done > share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(
            opened(model),
            str(out),
            **{"dtype": "float32", "shard_bytes": 1 << 20} | changes,
            on_progress=interrupt,
        )


@pytest.mark.parametrize("share", [0, 0.3, 0.55, 0.99])
def test_an_export_that_was_cut_off_keeps_its_whole_shards_and_ends_the_same(run, whole, tmp_path, share):
    cut_off(run, tmp_path, share)
    kept = {path: path.stat().st_ino for path in tmp_path.glob("*.safetensors")}
    assert (bool(kept), "config.json" in contents(tmp_path)) == (share > 0, False)
    write(tmp_path, {".podctl-draft-0123": "what a kill leaves"})

    made = export(opened(run), str(tmp_path), "float32", 1 << 20)

    assert contents(tmp_path) == whole
    assert {path: path.stat().st_ino for path in kept} == kept
    assert share - 0.25 < made["kept_bytes"] / made["bytes"] <= share


def test_a_version_1_marker_lets_its_export_go_on(tmp_path):
    shutil.copytree(ROOT / "tests/formats/checkpoint-10-factory/checkpoints/sample", tmp_path / "run")
    out = shutil.copytree(ROOT / "tests/formats/unfinished-export-1", tmp_path / "out")
    (out / MARKER).write_text(
        (out / MARKER).read_text().replace("/data/checkpoints/sample", f"{tmp_path}/run")
    )

    model = opened(tmp_path / "run", data={"sequence_length": 32, "sources": [{"files": "unread.txt"}]})

    assert export(model, str(out), "float32", 4200)["kept_bytes"] > 0

    export(model, str(tmp_path / "whole"), "float32", 4200)
    assert contents(out) == contents(tmp_path / "whole")


def test_a_folder_that_holds_anything_else_is_left_as_it_is(run, whole, tmp_path):
    sizes = {"dim": 256, "layers": 3, "ffn_dim": 512, "vocab_size": 2100}
    retrained = shutil.copytree(run, tmp_path / "retrained")
    cut_off(retrained, tmp_path / "other weights", 0.5)
    shutil.rmtree(retrained)
    save_random_model(retrained, seed=1, model=sizes)
    cut_off(run, tmp_path / "other model", 0.5)
    cut_off(retrained, tmp_path / "other type", 0.9, dtype="bfloat16")
    cut_off(retrained, tmp_path / "added to", 0.5)
    cases = {
        write(tmp_path / "notes", {"config.json": "mine"}): "it holds config.json",
        write(tmp_path / "finished", whole): "it holds chat_template.jinja and",
        write(tmp_path / "added to", {"notes.txt": "mine"}): "it holds notes.txt",
        tmp_path / "other weights": "an earlier state of this model",
        tmp_path / "other model": f"another unfinished export .model run:{run}",
        tmp_path / "other type": "dtype bfloat16",
    }
    for folder, message in cases.items():
        before = contents(folder)
        with pytest.raises(UserError, match=f"is not empty: .*{message}") as refusal:
            export(opened(retrained), str(folder), "float32", 1 << 20)
        assert (refusal.value.exit_status, contents(folder)) == (2, before)
    with pytest.raises(UserError, match="is a file"):
        export(opened(run), str(tmp_path / "notes/config.json"), None, 1 << 20)


def test_damaged_or_too_large_weights_leave_nothing_behind(run, tmp_path):
    damage(shutil.copytree(run, tmp_path / "damaged") / "1")
    with pytest.raises(UserError, match="cannot be read"):
        export(opened(tmp_path / "damaged"), str(tmp_path / "out"), "float32", 1 << 30)
    assert contents(tmp_path / "out") == {}

    large = save_random_model(tmp_path / "large", spread=1e5)
    with pytest.raises(UserError, match="too large for float16"):
        export(opened(large), str(tmp_path / "out"), "float16", 1000)
    assert contents(tmp_path / "out") == {}


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_export_goes_on_once_there_is_room(run, whole, tmp_path):
    with on_a_small_disk(tmp_path / "small") as (podctl, enter):
        command = ["export", run, podctl.home / "out", "--dtype", "float32", "--shard-size", 1]

        complaint = podctl.fails(1, *command)

        assert f"The disk of {podctl.home}/out is full. " in complaint
        assert "the same command goes on" in complaint
        subprocess.run([*enter, "mount", "-o", "remount,size=32m", "small", podctl.home], check=True)
        result = podctl.attempt(*command)
        assert (result.code, "which were kept" in result.stderr) == (0, True), result
        subprocess.run([*enter, "cp", "-r", podctl.home / "out", tmp_path], check=True)
    assert contents(tmp_path / "out") == whole


@pytest.mark.slow
@pytest.mark.long
def test_an_export_from_a_bucket_to_a_bucket_goes_on_after_a_refusal(podctl, run, whole):
    class Refusing(Buckets):
        refused = "model-00004"

        def _upload(self, request, query):
            if self.refused and self.refused in f"{query}{request.body[:300]}":
                return 403, {}, json.dumps({"error": {"code": 403, "message": "Forbidden"}}).encode()
            return super()._upload(request, query)

    with Refusing() as store:
        for path in filter(Path.is_file, run.rglob("*")):
            store.put(f"run/{path.relative_to(run)}", path.read_bytes())
        podctl.variables["STORAGE_EMULATOR_HOST"] = store.url
        command = [
            "export",
            f"gs://{BUCKET}/run",
            f"gs://{BUCKET}/out",
            "--dtype",
            "float32",
            "--shard-size",
            1,
        ]

        assert "3 of " in podctl.fails(1, *command)
        store.refused = None
        assert "which were kept" in podctl.attempt(*command).stderr

        assert {name[4:]: each for name, each in store.objects.items() if name.startswith("out/")} == whole
        assert "is not empty" in podctl.fails(2, *command)
