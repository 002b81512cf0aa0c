"""Train a published model, export it, and use the export through the calls that people make."""

import json
import shutil

import numpy as np
import pytest

from tests.support.chats import chat
from tests.support.checkpoints import save_random_model
from tests.support.cli import write
from tests.support.exports import FIRST_SPECIAL, SPECIAL, trained_ids, write_tokenizer
from tests.support.peer import TINY, own_outputs, recipe_from
from tests.support.tasks import as_lines
from tests.support.training import train_here
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.chat import Chat
from trainer.models.sampling import Sampling
from trainer.operations.models import export_model, generate
from trainer.spec.errors import UserError
from trainer.spec.operations import Context
from trainer.spec.recipe.loader import read_model
from trainer.spec.recipe.origins import Finder, find_origin
from trainer.weights.opened import InferenceModel

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": FIRST_SPECIAL + 3, "bos_token_id": None, "eos_token_id": FIRST_SPECIAL + 2}
SIZES |= {"pad_token_id": FIRST_SPECIAL + 2, "max_position_embeddings": 32}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = {"sliding_window": 5, "sliding_window_pattern": 2, "head_dim": 12, "query_pre_attn_scalar": 7}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen3": {"head_dim": 12},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 16, "head_dim": 16},
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
}
ASKED = chat("1.\n\n2. 12?")
PAIR = {"chosen": chat("1.\n\n2. 12?", "Yes, a pod."), "rejected": chat("1.\n\n2. 12?", "No.")}
RECORDS = {"pretrain": {"text": "1.\n\n2. 12? Yes, a pod."}, "sft": {"messages": PAIR["chosen"]}}
RECORDS |= {"dpo": PAIR, "reward": PAIR, "ppo": {"prompt": ASKED}, "grpo": {"prompt": ASKED}}
RECIPE = """\
data: {sequence_length: 64, lanes: 1, epochs: null, sources: [{files: records.jsonl}]}
train: {steps: 1, batch_size: 2, precision: float32}
optimizer: {learning_rate: 3e-2, warmup_steps: 0}
rl: {reward_function: "own.py:high", max_new_tokens: 4, group_size: 2}
"""


def publish(peer, folder, family="llama", **tokenizer):
    options = TINY | SIZES | FAMILIES[family]
    if family == "gemma3":
        images = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        images |= {"image_size": 8, "patch_size": 4}
        options = {"text_config": options, "vision_config": images, "mm_tokens_per_image": 4}
    peer("make", folder, family, "float32", options)
    return write_tokenizer(folder, **tokenizer)


def train(folder, base, task, *settings):
    files = {"recipe.yml": RECIPE, "records.jsonl": as_lines([RECORDS[task]] * 4)}
    write(
        folder, files | {"own.py": "def high(completion_ids):\n    return list(map(max, completion_ids))\n"}
    )
    settings = [f"task={task}", f"model={{from: '{base}', remat: none}}", *settings]
    training = train_here(folder / "recipe.yml", task, *settings)
    assert (training.error, training.steps) == (None, [1])
    return folder / task


def spec_of(folder):
    return read_model(find_origin(str(folder), folder, Finder()), "MODEL")


def as_a_command_opens(folder):
    return InferenceModel.of(spec_of(folder), Storage())


def exported(run, out, shard_bytes=1 << 30):
    export_model(
        Context(lambda _: None), spec_of(run).model_dump(mode="json"), str(out), None, shard_bytes, None
    )
    return out


def with_adapter(run):
    return exported(run, run.with_name("whole")), exported(run, run.with_name("adapter"), shard_bytes=None)


def rewards_here(folder):
    here = as_a_command_opens(folder)
    ids, weights = trained_ids(here.tokenizer, "reward", PAIR), here.load()
    rows = [row + [0] * (64 - len(row)) for row in ids]
    scores = own_outputs(here.model, weights, rows)
    return ids, [scores[n, len(row) - 1] for n, row in enumerate(ids)]


def check_rewards(peer, folder, ids, rewards):
    for side in ("right", "left"):
        found = peer("rewards", folder, list(PAIR.values()), side)
        assert found["ids"] == ids
        assert found["alone"] == pytest.approx(rewards, abs=1e-3)
        assert found["padded"] == pytest.approx(rewards, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        *((family, "sft") for family in FAMILIES),
        *(("llama", task) for task in ("pretrain", "dpo", "ppo", "grpo")),
    ],
)
@pytest.mark.long_except("qwen2")
def test_a_tuned_model_and_its_adapter_give_the_same_ids_logits_and_answer(peer, tmp_path, family, task):
    base = publish(peer, tmp_path / "base", family)
    run = train(tmp_path, base, task, "lora={rank: 2, alpha: 3}")
    here = as_a_command_opens(run)
    (ids,) = trained_ids(here.tokenizer, "sft", RECORDS["sft"])
    logits, answer = own_outputs(here.model, here.load(), [ids]), generate(here, ASKED, 0, Sampling(6, 0))
    assert np.abs(logits - peer.logits(base, [ids])).max() > 0.02

    for folder in with_adapter(run):
        assert peer("chat_ids", folder, PAIR["chosen"], {})[: len(ids)] == ids
        np.testing.assert_allclose(peer.logits(folder, [ids]), logits, atol=1e-3)
        assert peer("answer", folder, ASKED, 6) == [Chat(here.tokenizer).prompt(ASKED), answer["ids"]]
        assert peer("tokenized", folder, "a", {})["length"] == 64
    back = as_a_command_opens(tmp_path / "adapter")
    np.testing.assert_allclose(own_outputs(back.model, back.load(), [ids]), logits, atol=1e-3)
    assert json.loads((tmp_path / "whole/config.json").read_text())["max_position_embeddings"] == 64


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.long_except("llama")
def test_a_reward_model_and_its_adapter_give_the_same_rewards_alone_and_padded(peer, tmp_path, family):
    run = train(tmp_path, publish(peer, tmp_path / "base", family), "reward", "lora={rank: 2}")
    ids, rewards = rewards_here(run)
    assert abs(rewards[0] - rewards[1]) > 0.02

    for folder in with_adapter(run):
        check_rewards(peer, folder, ids, rewards)
    assert rewards_here(tmp_path / "adapter") == (ids, pytest.approx(rewards, abs=1e-3))


@pytest.mark.long
def test_a_reward_model_whose_only_special_token_ends_it_gets_a_pad_and_still_works_here(peer, tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", special=["<|im_end|>"])
    base = exported(
        save_random_model(tmp_path / "made", tokenizer=str(tokenizer), model={"vocab_size": 260}),
        tmp_path / "base",
    )
    run = train(tmp_path, base, "reward")
    ids, rewards = rewards_here(run)

    first = exported(run, tmp_path / "first")

    check_rewards(peer, first, ids, rewards)
    assert json.loads((first / "config.json").read_text())["pad_token_id"] == 260
    assert rewards_here(first) == (ids, pytest.approx(rewards, abs=1e-5))
    train(tmp_path, base, "ppo", f"rl.reward_model={{from: '{first}'}}")
    again = train(tmp_path / "again", first, "reward")
    second = exported(again, tmp_path / "second")
    check_rewards(peer, second, *rewards_here(again))
    for name in ("chat_template.jinja", "config.json"):
        assert (second / name).read_text() == (first / name).read_text()


@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_an_export_keeps_the_sampling_defaults_of_its_origin_and_stops_at_the_end_of_a_turn(
    peer, tmp_path, own_tokenizer
):
    text_end, _, turn_end = range(FIRST_SPECIAL, FIRST_SPECIAL + 3)
    defaults = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    defaults |= {"pad_token_id": text_end, "bos_token_id": text_end}
    base = publish(peer, tmp_path / "base", eos_token=SPECIAL[0])
    write(base, {"generation_config.json": json.dumps(defaults | {"eos_token_id": text_end})})
    tokenizer = write_tokenizer(tmp_path / "tokenizer", eos_token=SPECIAL[0]) if own_tokenizer else base
    run = saved_from(base, tmp_path / "run", tokenizer=str(tokenizer), lora={"rank": 2})

    for folder in with_adapter(run):
        found = peer("generation_config", folder)
        assert found.items() >= (defaults | {"eos_token_id": [turn_end, text_end]}).items()


def saved_from(base, folder, model=(), **sections):
    """Save a run that started from `base`, with random weights."""
    settings = recipe_from(base, model={"from": str(base), **dict(model)}, **sections).to_settings()
    return save_random_model(folder, **{key: settings[key] for key in settings.keys() - {"data", "mesh"}})


@pytest.mark.parametrize(
    "model", [{"parallel_block": True}, {"experts": 4, "shared_experts": 2}], ids=["cohere2_moe", "qwen2_moe"]
)
@pytest.mark.long
def test_an_adapter_fits_a_base_whose_family_reorders_or_scales_its_matrices(peer, tmp_path, model):
    sizes = {"model": model | {"vocab_size": 262}, "tokenizer": str(write_tokenizer(tmp_path / "tokenizer"))}
    base = exported(save_random_model(tmp_path / "made", **sizes), tmp_path / "base")

    whole, adapter = with_adapter(train(tmp_path, base, "sft", "lora={rank: 2}"))

    ids = [list(range(30))]
    assert np.abs(peer.logits(whole, ids) - peer.logits(base, ids)).max() > 0.02
    np.testing.assert_allclose(peer.logits(adapter, ids), peer.logits(whole, ids), atol=1e-3)


def test_an_adapter_that_peft_would_not_make_the_same_model_of_is_refused(peer, tmp_path):
    base, lora = publish(peer, tmp_path / "base"), {"lora": {"rank": 2}}
    adapted = exported(saved_from(base, tmp_path / "first", **lora), tmp_path / "adapted", shard_bytes=None)
    gone = shutil.copytree(base, tmp_path / "gone")
    cases = {
        "it is not a run": base,
        "has no `lora`": saved_from(base, tmp_path / "full"),
        "has no model.from": save_random_model(tmp_path / "scratch", **lora),
        "cannot load a run": saved_from(tmp_path / "full", tmp_path / "second", **lora),
        r"differs from its base, .*, in model.rope_theta\.": saved_from(
            base, tmp_path / "rope", {"rope_theta": 5, "remat": "none"}, **lora
        ),
        "is an adapter already": saved_from(adapted, tmp_path / "twice", **lora),
        "is gone or damaged": saved_from(gone, tmp_path / "orphan", **lora),
    }
    (gone / "config.json").unlink()

    for message, model in cases.items():
        with pytest.raises(UserError, match=f"as an adapter: .*{message}") as refusal:
            exported(model, tmp_path / "out", shard_bytes=None)
        assert (refusal.value.exit_status, (tmp_path / "out").exists()) == (2, False)
