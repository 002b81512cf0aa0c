"""What becomes of a chat under published templates that drop, move or refuse some of its parts."""

import dataclasses
import io
import json

import pytest
import sentencepiece

from tests.support.chats import chat, shown, trl_templates
from tests.support.cli import write
from tests.support.corpus import make_recipe
from tests.support.peer import SMOL
from tests.support.shards import encoded
from trainer.data.formats.reader import BadRecord
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.chat import Chat
from trainer.data.tokenization.tokenizer import BYTES, load_tokenizer
from trainer.spec.errors import RequestError
from trainer.spec.recipe.resuming import check_resumable

SYSTEM = {"role": "system", "content": "S"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"day": "Friday"}}}
EXCHANGE = [
    *chat("Q"),
    {"role": "assistant", "tool_calls": [CALL | {"id": "123456789"}]},
    {"role": "tool", "tool_call_id": "123456789", "content": "3"},
    {"role": "assistant", "content": "A"},
]
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def under(name, **variables):
    return load_tokenizer("bytes", Storage(), None, str(trl_templates()[name]), variables)


def trained(messages, name, task="sft", **variables):
    return [
        text.replace("\uff5c", "|") for text in shown({"messages": messages}, task, under(name, **variables))
    ]


def test_mistral_takes_a_call_its_result_and_an_answer():
    call = '[TOOL_CALLS] [{"name": "f", "arguments": {"day": "Friday"}, "id": "123456789"}]</s>'
    rest = f'[/INST][{call}][TOOL_RESULTS] {{"content": 3, "call_id": "123456789"}}[/TOOL_RESULTS][ A</s>]'
    assert trained(EXCHANGE, "mistral_7b_v0_3") == [f"<s>[INST] Q{rest}"]
    assert trained([SYSTEM, *EXCHANGE], "mistral_7b_v0_3") == [f"<s>[INST] S\n\nQ{rest}"]
    (prompt,) = trained([SYSTEM, *EXCHANGE], "mistral_7b_v0_3", "grpo")
    assert prompt.startswith("<s>[INST] S\n\nQ[/INST][TOOL_CALLS]")
    assert prompt.endswith("[/TOOL_RESULTS]")


@pytest.mark.parametrize("given", [{}, {"id": "call_of_another_length"}])
def test_mistral_gets_ids_of_nine_characters_that_match(given):
    result = {"role": "tool", "content": "3", "tool_call_id": given.get("id")}
    messages = [EXCHANGE[0], {"role": "assistant", "tool_calls": [CALL | given]}, result, EXCHANGE[3]]
    (text,) = trained(messages, "mistral_nemo")
    of_call, of_result = (part.partition('"')[0] for part in text.split('id": "')[1:])
    assert of_call == of_result


def test_each_answer_gets_the_system_message_where_mistral_shows_it_when_generating():
    assert trained([SYSTEM, *chat("Q", "A", "Q", "A")], "mistral_7b_v0_3") == [
        "<s>[INST] Q[/INST] A</s>[INST] S\n\nQ[/INST][ A</s>]",
        "<s>[INST] S\n\nQ[/INST][ A</s>]",
    ]


@pytest.mark.parametrize(
    "keys", [{"content": "<think>\nR\n</think>\n\nA"}, {"content": "A", "reasoning_content": "R"}]
)
@pytest.mark.parametrize(
    ("name", "start"), [("deepseek_r1_distill", "<think>\n["), ("deepseek_r1_distill_v2", "[<think>\n")]
)
def test_r1_is_trained_on_the_reasoning_that_its_template_removes(keys, name, start):
    (text,) = trained([*chat("Q"), {"role": "assistant", **keys}], name)
    assert text == f"<s><|User|>Q<|Assistant|>{start}R\n</think>\n\nA<|end▁of▁sentence|>]"


def test_qwen_3_is_trained_on_the_reasoning_of_every_turn_and_sees_none_of_an_earlier_one():
    first, second = (f"<think>\nR{number}\n</think>\n\nA{number}" for number in (1, 2))
    asked = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert trained(chat("Q", first, "Q", second), "qwen3") == [
        f"{asked}A1<|im_end|>\n{asked}[{second}<|im_end|>]\n",
        f"{asked}[{first}<|im_end|>]\n",
    ]
    pair = {"prompt": chat("Q"), "chosen": chat("", first, "Q", second)[1:], "rejected": "no"}
    with pytest.raises(BadRecord, match="cannot show all turns of an answer whole"):
        shown(pair, "dpo", under("qwen3"))


@pytest.mark.parametrize(
    ("name", "record", "part"),
    [
        ("smollm2", {"messages": EXCHANGE}, "a tool call"),
        ("smollm2", {"messages": EXCHANGE[:2]}, "a tool call"),
        ("gemma3", {"messages": EXCHANGE}, "a tool call"),
        ("gemma3", {"messages": EXCHANGE[:2]}, "a tool call"),
        ("gemma", {"messages": [SYSTEM, *chat("Q", "A")]}, "a system message"),
        ("llama3", {"messages": chat("Q", "A"), "tools": [{"name": "f"}]}, "the list of tools"),
        (
            "llama3_1",
            {"messages": [*chat("Q"), EXCHANGE[1] | {"content": "So"}]},
            "the text beside a tool call",
        ),
        ("llama3", {"messages": [*chat("Q"), EXCHANGE[3] | {"thinking": "R"}]}, "the reasoning of an answer"),
    ],
)
def test_a_part_that_the_template_cannot_express_is_named_with_the_template(name, record, part):
    with pytest.raises(BadRecord, match=f"template `{name}.jinja` cannot express {part}") as refusal:
        shown(record, tokenizer=under(name))
    assert "chat_template" in refusal.value.hint
    assert shown(record, tokenizer=BYTES)  # The hint names `plain`.


@pytest.mark.slow
def test_data_check_and_launch_find_a_tool_call_that_the_tokenizers_template_drops(podctl):
    write(
        podctl.folder, {"a.jsonl": encoded("a.jsonl", [{"messages": chat("Q", "A")}, {"messages": EXCHANGE}])}
    )
    data = "data={held_out: null, sources: [{files: a.jsonl}]}"
    recipe = ["sft", "--hardware", "cpu", "--set", data, "--set", f"tokenizer={SMOL}"]

    result = podctl.attempt("data", "check", *recipe)

    said = " ".join(f"{result.stdout} {result.stderr}".split())
    assert result.code == 1
    assert f"a.jsonl:2: the chat template of {SMOL} cannot express a tool call" in said
    assert "bad record" not in said
    assert "cannot express a tool call" in podctl.fails(
        2, "launch", "--pod", "local:1", *recipe[:1], *recipe[3:]
    )
    assert podctl.json("runs", "--json") == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [("llama3_1", '\n\n{"t": 3}<|eot_id|>'), ("qwen2_5", '\n{"t": 3}\n')],
)
def test_a_result_that_is_an_object_is_shown_in_the_templates_own_way(name, expected):
    (text,) = trained([*EXCHANGE[:2], EXCHANGE[2] | {"content": {"t": 3}}, EXCHANGE[3]], name)
    assert expected in text.rpartition("Friday")[2].partition("]")[2].partition("[")[0]


def test_a_developers_message_is_a_system_message_to_a_template_that_knows_none():
    messages = chat("Q", "A")
    assert trained([SYSTEM | {"role": "developer"}, *messages], "qwen2_5") == trained(
        [SYSTEM, *messages], "qwen2_5"
    )


def test_answers_are_found_where_a_template_measures_or_skips_texts():
    template = (
        "{% for m in messages if m.content %}{{ m.role }} {{ m.content | length }}: {{ m.content }}</s>"
        "{% endfor %}"
    )
    tokenizer = dataclasses.replace(BYTES, chat_template=template)
    assert shown({"messages": chat("Q", "one two", "", "three")}, tokenizer=tokenizer) == [
        "user 1: Q</s>[assistant 7: one two</s>assistant 5: three</s>]"
    ]


@pytest.mark.parametrize("expression", ["messages.__class__.__mro__", "messages.append(1)"])
def test_a_template_can_neither_reach_into_python_nor_change_the_chat(expression):
    tokenizer = dataclasses.replace(BYTES, chat_template=f"{{{{ {expression} }}}}")
    for _ in ("judged", "remembered"):
        with pytest.raises(BadRecord, match="unsafe"):
            Chat(tokenizer).render(chat("Q"))


def test_the_recipes_template_variables_apply_unless_a_record_has_its_own():
    record, tokenizer = {"prompt": chat("Q")}, under("qwen3", enable_thinking=False)
    assert shown(record, "grpo", tokenizer)[0].endswith("assistant\n<think>\n\n</think>\n\n")
    own = record | {"chat_template_kwargs": '{"enable_thinking": true}'}
    assert shown(own, "grpo", tokenizer)[0].endswith("assistant\n")
    with pytest.raises(RequestError, match="chat_template_kwargs"):
        check_resumable(make_recipe(), make_recipe(chat_template_kwargs={"enable_thinking": False}))


def write_sentencepiece(folder, **config):
    """It is made as Llama's is, and has ChatML's tokens in `added_tokens.json`."""
    model, lines = io.BytesIO(), ["user assistant system hello there, how are you today"] * 20
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": CHATML, "add_bos_token": True} | config
    files = {"added_tokens.json": {"<|im_start|>": 320, "<|im_end|>": 321}, "tokenizer_config.json": config}
    write(
        folder,
        {"tokenizer.model": model.getvalue()} | {name: json.dumps(each) for name, each in files.items()},
    )
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}])
def test_sentencepiece_with_added_tokens_gives_transformers_ids(tmp_path, chat_peer, config):
    name, messages = write_sentencepiece(tmp_path, **config), chat("hello there", " how are you")
    tokenizer = load_tokenizer(name, Storage())

    ((ids, (answer,)),) = Chat(tokenizer).answered(messages, [1])

    assert ids == chat_peer("encode", name, messages, {})
    assert ids[answer[-1]] == Chat(tokenizer).stop_ids()[0] == 321
    assert tokenizer.text_of(ids[answer.start : answer.stop]).strip() == "how are you<|im_end|>"
    assert 321 not in tokenizer.encode(["<|im_end|>"])[0]


def test_a_run_that_began_without_the_added_tokens_goes_on_without_them(tmp_path):
    name = write_sentencepiece(tmp_path)
    fresh = load_tokenizer(name, Storage())
    assert load_tokenizer(name, Storage(), fresh.revision).vocab_size == 322
    assert load_tokenizer(name, Storage(), fresh.digest).vocab_size == 320


@pytest.mark.slow
@pytest.mark.parametrize("is_listed", [True, False], ids=["in the config", "in files"])
def test_named_templates_and_added_tokens_beside_a_tokenizer_json(tmp_path, chat_peer, is_listed):
    templates = {"default": CHATML, "tool_use": "{{ tools[0].function.name }}<new>" + CHATML}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
    }
    files = {"chat_template.jinja": CHATML, "additional_chat_templates/tool_use.jinja": templates["tool_use"]}
    write(
        tmp_path,
        {
            "tokenizer.json": load_tokenizer(SMOL, Storage()).files.content,
            "tokenizer_config.json": json.dumps(config | ({"chat_template": listed} if is_listed else {})),
            "added_tokens.json": json.dumps({"<new>": 49152}),
            **({} if is_listed else files),
        },
    )
    own, messages = Chat(load_tokenizer(str(tmp_path), Storage())), chat("Q")

    for variables in ({}, {"tools": [{"type": "function", "function": {"name": "f"}}]}):
        assert own.prompt(messages, variables) == chat_peer("encode", tmp_path, messages, variables, True)
        assert (49152 in own.prompt(messages, variables)) == bool(variables)
