"""An export's tokenizer and templates give transformers the ids that they give here."""

import json
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.chats import chat, trl_templates
from tests.support.checkpoints import save_random_model
from tests.support.cli import write
from tests.support.corpus import documents
from tests.support.exports import (
    CHATML,
    SPECIAL,
    trained_ids,
    write_sentencepiece,
    write_tokenizer,
)
from tests.support.peer import SMOL, opened
from trainer.data.formats.reader import BadRecord
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.chat import Chat
from trainer.data.tokenization.tokenizer import load_tokenizer
from trainer.evaluation.evaluator import Evaluator
from trainer.models.sampling import Sampling
from trainer.operations.models import generate
from trainer.tasks.encodings.examples import prompt_ids
from trainer.weights.export import export
from trainer.weights.export_template import exported_templates
from trainer.weights.loading import check_same_tokenizer

pytestmark = pytest.mark.slow
TEXTS = ["1.\n\n2.", "12 a  pod", " the før\n", "a<|im_end|>the mesh<|im_start|> run", "ﬁ\t語 "]
TEXTS += documents(40, seed=1)
PAIR = {"chosen": chat("Why?", "So.", "And?", "Yes, a pod."), "rejected": chat("Why?", "So.", "And?", "No")}


def exported(folder, tokenizer, model=(), task="pretrain", **keys):
    """Export a random model with this tokenizer to `folder`/out, and return it as it is here."""
    model = {"dim": 8, "layers": 1, "ffn_dim": 8, "vocab_size": 384, **dict(model)}
    save_random_model(folder / "run", sources=[{"files": "unread.jsonl"}], model=model, task=task)
    run = opened(folder / "run", tokenizer=str(tokenizer), task=task, **keys)
    export(run, str(folder / "out"), None, 1 << 30)
    return run


def check_ids(peer, folder, tokenizer, **options):
    expected = [prompt_ids(tokenizer, text) for text in TEXTS]
    assert peer("tokenized", folder, TEXTS, options)["ids"] == expected
    assert [prompt_ids(opened(folder).tokenizer, text) for text in TEXTS] == expected
    asked = PAIR["chosen"][:3]
    assert peer("chat_ids", folder, asked, {"add_generation_prompt": True}) == Chat(tokenizer).prompt(asked)


@pytest.mark.long
def test_the_export_of_smollm2s_tokenizer_gives_the_ids_that_were_trained_on(peer, tmp_path):
    check_ids(peer, tmp_path / "out", exported(tmp_path, SMOL, {"vocab_size": 49152}).tokenizer)


@pytest.mark.parametrize("trusts", [None, True])
def test_no_class_and_no_setting_of_the_origin_replaces_the_tokenizers_own_rules(peer, tmp_path, trusts):
    settings = {"add_bos_token": True, "bos_token": SPECIAL[0], "split_special_tokens": True}
    settings |= {"add_prefix_space": True, "auto_map": {"AutoTokenizer": ["absent.Tokenizer", None]}}
    run = exported(tmp_path, write_tokenizer(tmp_path / "tokenizer", **settings), {"qkv_bias": True})

    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "qwen2"
    check_ids(peer, tmp_path / "out", run.tokenizer, trust_remote_code=trusts)


def test_a_qwen_2_with_qwens_own_tokenizer_is_exported_without_code(peer, tmp_path):
    words = {
        "type": "Split",
        "pattern": {"Regex": peer("qwen_words")},
        "behavior": "Isolated",
        "invert": False,
    }
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    settings = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, to_bytes]}}
    tokenizer = write_tokenizer(tmp_path / "tokenizer", settings=settings | {"normalizer": {"type": "NFC"}})

    check_ids(peer, tmp_path / "out", exported(tmp_path, tokenizer, {"qkv_bias": True}).tokenizer)
    assert not list((tmp_path / "out").glob("*.py"))


AS_TRAINED_BY_DEFAULT = {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}


@pytest.mark.parametrize(
    ("added_as", "config", "training", "model"),
    [
        ("added_tokens.json", {"legacy": False}, {}, {}),
        ("added_tokens_decoder", {"legacy": True}, {}, {"qkv_bias": True}),
        ("added_tokens_decoder", {"add_prefix_space": False}, {}, {"sliding_window": 4}),
        ("added_tokens.json", {}, {"add_dummy_prefix": False, "user_defined_symbols": ["es", "\n\n"]}, {}),
        ("added_tokens.json", {}, {"model_type": "unigram", **AS_TRAINED_BY_DEFAULT}, {"qk_norm": True}),
    ],
    ids=["llama", "legacy", "no prefix", "whole pieces", "unigram"],
)
def test_a_sentencepiece_model_keeps_its_ids_and_its_added_tokens(
    peer, tmp_path, added_as, config, training, model
):
    run = exported(tmp_path, write_sentencepiece(tmp_path / "tokenizer", added_as, config, **training), model)

    check_ids(peer, tmp_path / "out", run.tokenizer)
    check_same_tokenizer(
        "rl.reward_model", opened(tmp_path / "out").model.settings, run.tokenizer, run.storage, run.cluster
    )
    assert json.loads((tmp_path / "out/added_tokens.json").read_text()) == {SPECIAL[1]: 300, SPECIAL[2]: 301}


def test_named_templates_and_the_recipes_variables_carry_over_and_a_caller_can_override_those(peer, tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tokenizer")
    shown = "{{ note.text }}{{ note.none is none }}{% if thinks is not defined or thinks %}think{% endif %}"
    templates = {"chat_template.jinja": shown + CHATML}
    templates["additional_chat_templates/tool_use.jinja"] = "{{ tools | tojson }}" + shown + CHATML
    variables = {"thinks": False, "note": {"text": "it's \"%}\\ før\n", "none": None}}
    here = Chat(exported(tmp_path, write(tokenizer, templates), chat_template_kwargs=variables).tokenizer)
    back, asked, seen = Chat(opened(tmp_path / "out").tokenizer), chat("Why?"), set()

    for options in ({}, {"thinks": True}, {"tools": [{"type": "function", "function": {"name": "add"}}]}):
        ids = peer("chat_ids", tmp_path / "out", asked, options | {"add_generation_prompt": True})
        assert ids == here.prompt(asked, options) == back.prompt(asked, options)
        seen.add(tuple(ids))
    assert len(seen) == 3


@pytest.mark.parametrize(
    "template",
    [
        CHATML + "\n",
        "  {% if true %}\n" + CHATML + "{% endif %}\n  ",
        CHATML + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",  # as Phi 3's ends
        CHATML.replace("<|im_end|>", " <|endoftext|> "),
        CHATML.replace("<|im_end|>", "\n"),
        "{% set end = '<|im_end|>\n' %}{% macro turn(m) %}{{ m.role }}: {{ m.content + end }}{% endmacro %}"
        "{% for m in messages %}{{ turn(m) }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}",
    ],
    ids=["line break", "spaces", "second end", "padded end", "no end", "macro"],
)
def test_a_reward_models_template_ends_where_its_reward_was_trained(peer, tmp_path, template):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", chat_template=template, eos_token=SPECIAL[0])
    here = exported(tmp_path, tokenizer, task="reward").tokenizer
    ids, back = trained_ids(here, "reward", PAIR), opened(tmp_path / "out", task="reward").tokenizer

    assert peer("chat_ids", tmp_path / "out", list(PAIR.values()), {}) == ids
    assert trained_ids(back, "reward", PAIR) == ids
    assert Chat(back).prompt(chat("Why?")) == Chat(here).prompt(chat("Why?"))


@pytest.mark.long
def test_every_template_that_trl_ships_ends_where_a_reward_was_trained_and_is_wrapped_once(peer, tmp_path):
    texts = {name: path.read_text() for name, path in trl_templates().items()}
    tags = r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
    special = [*sorted({*re.findall(tags, "".join(texts.values()))}), "<s>", "</s>"]
    write_tokenizer(tmp_path, special, bos_token="<s>", tokenizer_class="PreTrainedTokenizerFast")
    bare = load_tokenizer(str(tmp_path), Storage())
    chats, checked = list(PAIR.values()), 0

    for name, text in texts.items():
        here = replace(bare, chat_template=text)
        try:
            ids = trained_ids(here, "reward", PAIR)
        except BadRecord:  # Templates for images take no plain text.
            continue
        wrapped = exported_templates(here, is_scorer=True)["default"]
        back, checked = replace(here, chat_template=wrapped), checked + 1
        found = peer("chat_ids", tmp_path, chats, {"chat_template": wrapped})
        again = trained_ids(back, "reward", PAIR), exported_templates(back, is_scorer=True)["default"]
        assert (found, *again) == (ids, ids, wrapped), name

    assert checked > 200


def test_eval_and_generate_stop_at_the_templates_end_token_for_a_run_as_for_its_export(peer, tmp_path):
    from trainer.evaluation.harness import PodctlLM

    # The first of these that the model writes becomes the end of its turn, which no file names.
    special, asked = [*(f"<|{n}|>" for n in range(60)), "<|endoftext|>"], chat("Why?")
    template = (
        "{% for m in messages %}{{ m.content }}{{ 'END' if m.role == 'assistant' else ':' }}{% endfor %}"
    )
    tokenizer = write_tokenizer(tmp_path / "tokenizer", special, chat_template=template)
    endless = exported(tmp_path / "endless", tokenizer, {"vocab_size": 320})
    written = generate(endless, asked, 0, Sampling(24, 0))["ids"]
    end = next(token for token in written if token in endless.tokenizer.special_tokens)
    kept = written[: written.index(end)]
    assert any(token not in endless.tokenizer.special_tokens for token in written[len(kept) :])
    write_tokenizer(
        tokenizer, special, chat_template=template.replace("END", endless.tokenizer.piece_of(end))
    )
    run = exported(tmp_path, tokenizer, {"vocab_size": 320})

    assert peer("answer", tmp_path / "out", asked, 24)[1] == [*kept, end]
    for model in (run, opened(tmp_path / "out")):
        assert generate(model, asked, 0, Sampling(24, 0))["ids"] == [*kept, end]
        evaluator = Evaluator(model.model, model.tokenizer, model.cluster)
        request = SimpleNamespace(args=("Why?:", {"until": [], "max_gen_toks": 24}), task_name="own")
        scored = evaluator.run(model.load(), partial(PodctlLM(evaluator, 64).generate_until, [request]))
        assert scored == [model.tokenizer.text_of(kept)]
