"""Records as people have them: every part reaches the model, or the record is refused by name."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import chat, shown, texts_of
from tests.support.cli import write
from tests.support.corpus import make_recipe
from tests.support.shards import encoded
from trainer.data.formats.reader import BadRecord
from trainer.data.sources.catalog import build_catalog
from trainer.data.sources.data_file import Piece
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import BYTES
from trainer.spec.errors import WorkError
from trainer.tasks.registry import pipeline_for

pytestmark = pytest.mark.unit

ASKED = "user:\nQ\nassistant:\n"
SYSTEM = {"role": "system", "content": "S"}
PAIR = {"chosen": "C", "rejected": "R"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


def answer(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, *properties):
    schema = {"type": "object", "properties": {each: {"type": "string"} for each in properties}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def examples_in(path, task="sft"):
    rl = {"reward_function": "a.py:f", "max_new_tokens": 8}
    stream = make_recipe([{"files": str(path)}], task=task, data={"sequence_length": 900}, rl=rl).stream
    pipeline = pipeline_for(stream, build_catalog(stream, Storage()), BYTES, Storage())
    (corpus,) = pipeline.training_corpora().values()
    outcomes = corpus.documents(corpus.reader(Piece.whole(corpus.files[0])), None, Counter())
    return [example for _, _, examples in outcomes for example in examples]


@pytest.mark.parametrize("task", ["dpo", "reward"])
@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"system": "S", "question": "Q"}, f"system:\nS\n{ASKED}"),
        ({"system": "S", "prompt": "Q"}, f"system:\nS\n{ASKED}"),
        ({"instruction": "Q"}, ASKED),
        ({"Instruction": "Q", "Input": "I"}, "user:\nQ\n\nI\nassistant:\n"),
        ({"input": "Q", "system": ""}, ASKED),
        ({"messages": chat("Q")}, ASKED),
        ({"messages": chat("Q", "C")}, ASKED),
        ({"question": "Q", "history": [["a", "b"]]}, f"user:\na\nassistant:\nb</s>\n{ASKED}"),
        (
            {
                "conversations": SHAREGPT[:1],
                "chosen": {"from": "gpt", "value": "C"},
                "rejected": {"from": "gpt", "value": "R"},
            },
            ASKED,
        ),
        ({"system": "S", "chosen": chat("Q", "C"), "rejected": chat("Q", "R")}, f"system:\nS\n{ASKED}"),
        ({"prompt": [SYSTEM], "chosen": chat("Q", "C"), "rejected": chat("Q", "R")}, f"system:\nS\n{ASKED}"),
        ({"prompt": chat("Q"), "chosen": chat("Q", "C"), "rejected": chat("Q", "R")}, ASKED),
    ],
)
def test_a_pair_has_its_prompt_wherever_that_stands(task, record, prompt):
    pair = PAIR | record
    assert shown(pair, task) == [f"<s>{prompt}[C</s>]", f"<s>{prompt}[R</s>]"]


def test_a_pair_of_openais_has_its_prompt_and_tools_in_input():
    request = {"messages": chat("Q"), "tools": [tool("f")], "parallel_tool_calls": True}
    record = {"input": request, "preferred_output": [answer("C")], "non_preferred_output": [answer("R")]}
    prompt = f"<s>tools:\n{json.dumps([tool('f')])}\n{ASKED}"
    assert shown(record, "dpo") == [f"{prompt}[C</s>]", f"{prompt}[R</s>]"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": None},
        {"prompt": ""},
        {"prompt": " ", "chosen": "yes", "rejected": "yeah"},
        {"system": "S", "question": ""},
        {"title": "Q"},
        {"prompt": [], "chosen": [answer("C")], "rejected": [answer("R")]},
        {"chosen": chat("one", "C"), "rejected": chat("other", "R")},
    ],
)
def test_a_pair_with_no_prompt_is_refused(record):
    with pytest.raises(BadRecord, match="has no prompt"):
        shown(PAIR | record, "dpo")


@pytest.mark.parametrize("task", ["ppo", "grpo"])
@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        (
            {"prompt": "Q", "chosen": chat("Q", "C"), "rejected": chat("Q", "R"), "messages": chat("Q", "C")},
            ASKED,
        ),
        ({"prompt": "Q", "chosen": chat("Q", "C"), "rejected": chat("Q", "R")}, ASKED),
        ({"chosen": chat("Q", "C"), "rejected": chat("Q", "R")}, ASKED),
        ({"question": "Q", "answer": "the reward's secret"}, ASKED),
        ({"Problem": "Q", "System Prompt": "S"}, f"system:\nS\n{ASKED}"),
        ({"prompt": chat("Q", "Let me")}, f"{ASKED}Let me"),
        ({"prompt": "Q", "context": "the reward's secret"}, "Q"),
        ({"prompt": "<s>Q"}, "Q"),
    ],
)
def test_a_prompt_is_rendered_as_its_reward_model_saw_it(task, record, prompt):
    assert shown(record, task) == [f"<s>{prompt}"]


@pytest.mark.parametrize("record", [{"prompt": " "}, {"question": ""}, {"messages": [SYSTEM, *chat("")]}])
def test_an_empty_prompt_is_refused(record):
    with pytest.raises(BadRecord, match="the prompt is empty"):
        shown(record, "grpo")


ONE = f"{ASKED}[A</s>]\n"
SECOND_ONLY = f"user:\na\nassistant:\nb</s>\n{ONE}"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"system": "S", "conversations": SHAREGPT}, f"system:\nS\n{ONE}"),
        ({"system": "S", "instruction": "Q", "output": "A"}, f"system:\nS\n{ONE}"),
        ({"system": "S", "prompt": "Q", "completion": "A"}, f"system:\nS\n{ONE}"),
        ({"system": "S", "messages": [SYSTEM, *chat("Q", "A")]}, f"system:\nS\n{ONE}"),
        ({"system": "T", "messages": [SYSTEM, *chat("Q", "A")]}, f"system:\nT\n\nS\n{ONE}"),
        ({"MESSAGES": [{"Role": "User", "Content": "Q"}, {"Role": "Model", "Content": "A"}]}, ONE),
        ({"messages": chat("Q"), "response": "A"}, ONE),
        ({"question": "Q", "answer": 42}, f"{ASKED}[42</s>]\n"),
        ({"instruction": "Q", "context": "C", "response": "A"}, "user:\nQ\n\nC\nassistant:\n[A</s>]\n"),
        ({"inputs": [1, 2], "targets": [3], "inputs_pretokenized": b"Q", "targets_pretokenized": b"A"}, ONE),
        (
            {"instruction": "Q", "output": "A", "history": [["a", "b"]]},
            f"user:\na\nassistant:\n[b</s>]\n{ONE}",
        ),
        ({"instruction": "Q", "output": "A", "history": []}, ONE),
        ({"messages": [*chat("a"), answer("b", weight=0), *chat("Q"), answer("A", weight=1)]}, SECOND_ONLY),
        ({"messages": [*chat("a"), answer("b", train=False), *chat("Q", "A")]}, SECOND_ONLY),
        ({"messages": [*chat("Q"), answer(None, refusal="A")]}, ONE),
        ({"messages": [*chat("Q"), answer("A", reasoning="R")]}, f"{ASKED}[<think>R</think>A</s>]\n"),
        ({"messages": repr(chat("Q", "A")).replace("}, {", "}\n {")}, ONE),
        ({"prompt": "<s>Q", "completion": "A"}, "Q[A</s>]"),
        ({"prompt": "Q", "completion": '{"from": "Oslo"}'}, 'Q[{"from": "Oslo"}</s>]'),
        ({"text": "rendered"}, "[rendered</s>]"),
        ({"text": "<s>rendered</s>\n"}, "[rendered</s>]\n"),
        ({"input_ids": [257, 81, 65, 258], "labels": [-100, -100, 65, 258]}, "Q[A</s>]"),
        (
            {
                "input_ids": "[256, 257, 81, 65]",
                "attention_mask": [0, 1, 1, 1],
                "completion_mask": [0, 0, 0, 1],
            },
            "Q[A]",
        ),
        ({"segments": [{"label": False, "text": "<s>Q"}, {"label": True, "text": "A</s>"}]}, "Q[A</s>]"),
    ],
)
def test_every_part_of_a_demonstration_reaches_the_model(record, expected):
    assert shown(record) == [f"<s>{expected}"]


CALLED = {"name": "f", "arguments": {"day": "Friday"}}


@pytest.mark.parametrize(
    ("calling", "result"),
    [
        (answer(None, tool_calls=[call(**CALLED)]), {"role": "ipython", "content": {"t": 3}}),
        (answer("", tool_calls=[call("f", '{"day":"Friday"}')]), {"role": "tool", "content": '{"t": 3}'}),
        (answer("", tool_calls=json.dumps([CALLED])), {"role": "tool", "content": {"t": 3}}),
        (answer(None, function_call=CALLED), {"role": "function", "name": "f", "content": '{"t": 3}'}),
        (
            {"from": "function_call", "value": json.dumps(CALLED)},
            {"from": "observation", "value": '{"t": 3}'},
        ),
        (
            {"role": "function_call", "content": f"<tool_call>\n{json.dumps(CALLED)}\n</tool_call>"},
            {"role": "observation", "content": [{"type": "text", "text": '{"t": 3}'}]},
        ),
    ],
)
@pytest.mark.parametrize(
    "tools", [{"tools": [tool("f", "day")]}, {"functions": json.dumps([tool("f", "day")["function"]])}]
)
def test_a_tool_call_is_the_same_in_every_spelling(calling, result, tools):
    assert shown({"messages": [*chat("Q"), calling, result, answer("A")], **tools}) == [
        f"<s>tools:\n{json.dumps([tool('f', 'day')])}\n{ASKED}"
        f"[<tool_call>{json.dumps(CALLED)}</tool_call></s>]\n"
        'tool:\n{"t": 3}\nassistant:\n[A</s>]\n'
    ]


@pytest.mark.not_unit
@pytest.mark.slow
@pytest.mark.parametrize("uses_json", [False, True], ids=["structs", "json"])
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "saved"])
def test_tool_calls_that_datasets_saved_are_as_from_json_lines(tmp_path, chat_peer, name, uses_json):
    records = [
        {
            "messages": [*chat("Q"), answer("", tool_calls=[call(name, arguments)])],
            "tools": [tool(name, *arguments)],
        }
        for name, arguments in [("ping", {"port": 80}), ("book", {"day": "Friday"})]
    ]
    if uses_json:  # Only JSON can tell this null from padding.
        records[1]["messages"][1]["tool_calls"][0]["function"]["arguments"]["note"] = None

    features = chat_peer("save_with_datasets", records, tmp_path / name, uses_json)

    assert ("Json" in features) == uses_json
    assert texts_of(examples_in(tmp_path / name)) == [text for each in records for text in shown(each)]
    assert json.dumps({"day": "Friday"} | ({"note": None} if uses_json else {})) in shown(records[1])[0]


@pytest.mark.not_unit
@pytest.mark.slow
def test_chats_that_datasets_saved_as_csv_are_as_from_json_lines(tmp_path, chat_peer):
    records = [
        {"prompt": chat('It\'s "Q"\n}\n {'), "chosen": chat("", "C")[1:], "rejected": [answer("R")] * 2}
    ]
    chat_peer("save_with_datasets", records, tmp_path / "a.csv", False)
    assert texts_of(examples_in(tmp_path / "a.csv", "dpo")) == shown(records[0], "dpo")


@pytest.mark.parametrize(
    "content",
    [
        'instruction, input, output\nQ, , "A, 3,5"\n',
        'Instruction,Input,Output\r\nQ,,"A, 3,5"\r\n',
        "INSTRUCTION;input;output\nQ;;A, 3,5\n",
    ],
)
def test_alpacas_table_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert texts_of(examples_in(tmp_path / "a.csv")) == [f"<s>{ASKED}[A, 3,5</s>]\n"]


def test_a_title_above_the_heading_is_named_as_the_cause(tmp_path):
    path = write(tmp_path, {"a.csv": "My data,\ninstruction,output\nQ,A\n"}) / "a.csv"
    with pytest.raises(WorkError, match="the only field is 'My data'") as refusal:
        examples_in(path)
    assert "The first row must name the columns" in refusal.value.hint


def test_a_decimal_comma_is_text_for_the_model_and_a_number_for_the_reward(tmp_path):
    path = write(tmp_path, {"a.csv": "question;answer;note\nQ;3,5;\n"}) / "a.csv"
    assert texts_of(examples_in(path)) == [f"<s>{ASKED}[3,5</s>]\n"]
    assert examples_in(path, "grpo")[0].record == {
        "question": "Q",
        "answer": "3.5",
        "note": None,
        "prompt": chat("Q"),
    }


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"messages": [*chat("Q"), answer("A", weight=0.5)]}, "'weight' is 0.5"),
        ({"messages": [*chat("Q"), answer("A", weight=0)]}, "no answer"),
        ({"messages": [{"role": "user", "content": "Q", "train": True}, answer("A")]}, "has a true 'train'"),
        ({"messages": [*chat("Q"), answer("A", train_detail=[{"begin_offset": 0}])]}, "'train_detail'"),
        ({"messages": chat([{"type": "image"}, {"type": "text", "text": "Q"}], "A")}, "type 'image'"),
        ({"messages": chat("Q", "A"), "images": ["a.png"]}, "has 'images'"),
        ({"messages": chat("Q", "A"), "tools": '[{"name": '}, "'tools' is"),
        ({"messages": chat("Q", "A"), "chat_template_kwargs": "{no"}, "'chat_template_kwargs' is"),
        (
            {"messages": [*chat("Q"), answer("", tool_calls=[call("f", '{"a": ')])]},
            "arguments of a call of f",
        ),
        ({"prompt": json.dumps(chat("Q"))[:-3], "completion": "A"}, "'prompt' is .* not a list of messages"),
        ({"prompt": "Q", "completion": "A", "label": False}, "undesirable"),
        ({"instruction": "Q", "output": None, "text": "Q"}, r"'output' \(empty\)"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "neither -100 nor the id"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3]}, "'labels' has 2 values"),
        ({"instruction": None, "input": "", "output": "A"}, "the question is empty"),
        ({"messages": chat(*"QA" * 1001)}, "limit of 2,000 messages"),
        ({"input_ids": [1, 259]}, "has 259"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, "no token after the first"),
    ],
)
def test_a_part_that_cannot_reach_the_model_is_refused_by_name(record, problem):
    with pytest.raises(BadRecord, match=problem):
        shown(record)


COLUMNS = st.sampled_from(
    [
        *("messages", "prompt", "completion", "chosen", "rejected", "system", "instruction", "input"),
        *("output", "history", "tools", "text", "segments", "input_ids", "labels", "chat_template_kwargs"),
        *("preferred_output", "non_preferred_output"),
    ]
)
KEYS = st.sampled_from(
    [
        "role",
        "content",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "type",
        "weight",
        "messages",
        "thinking",
    ]
)
LEAVES = st.sampled_from(
    [None, "", "a", "[", "{}", "user", "assistant", "tool", "function_call", "</think>", 0, 1.5]
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4)
)
MESSAGES = st.lists(
    st.builds(
        lambda role, others: {"role": role, "content": "a"} | others,
        st.sampled_from(["system", "user", "assistant", "tool", "function_call"]),
        st.dictionaries(KEYS, VALUES, max_size=1),
    ),
    max_size=4,
)


@given(st.sampled_from(["sft", "dpo", "grpo"]), st.dictionaries(COLUMNS, VALUES | MESSAGES, max_size=5))
def test_any_record_gives_examples_or_a_reason(task, record):
    try:
        texts = shown(record, task)
    except BadRecord as bad:
        texts = [bad.problem]
    assert all(texts)


ODD_VALUES = [
    None,
    True,
    0,
    1.5,
    "",
    "a",
    "[",
    "[1]",
    "{1, 2}",
    "{1: 2}",
    b"\xff",
    [],
    [None],
    [[]],
    {},
    {"a": []},
]
WITH_TOOLS = [
    {"role": "user", "content": [{"type": "text", "text": "Q"}], "name": "n"},
    answer("", tool_calls=[{"id": "1", **call("f", {"a": "b"})}], reasoning_content="T", weight=1),
    {"role": "tool", "content": "R", "tool_call_id": "1"},
    answer("A"),
]


def with_one_value_replaced(value):
    """Yield the value with each odd value in the place of each of its parts, at any depth."""
    places = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for place in places:
        for replacement in (*ODD_VALUES, *with_one_value_replaced(value[place])):
            changed = value.copy()
            changed[place] = replacement
            yield changed


@pytest.mark.parametrize(
    ("task", "record"),
    [
        ("sft", {"messages": WITH_TOOLS, "tools": [tool("f", "a")], "system": "S"}),
        ("sft", {"messages": chat("Q", "A"), "chat_template_kwargs": {"tools": [tool("f")], "a": 1}}),
        ("sft", {"conversations": [SHAREGPT[0], {"from": "function_call", "value": {"name": "f"}}]}),
        ("sft", {"instruction": "Q", "input": "I", "context": "C", "output": "A", "history": [["a", "b"]]}),
        ("sft", {"prompt": chat("Q"), "completion": [answer("A")], "label": True}),
        ("sft", {"segments": [{"label": False, "text": "Q"}, {"label": True, "text": "A"}]}),
        ("sft", {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}),
        ("dpo", {"prompt": "Q", **PAIR}),
        ("dpo", {"conversations": SHAREGPT, "system": "S", **PAIR}),
        ("dpo", {"prompt": [SYSTEM], "chosen": chat("Q", "C"), "rejected": chat("Q", "R")}),
        (
            "dpo",
            {
                "input": {"messages": chat("Q"), "tools": [tool("f")]},
                "preferred_output": [answer("C")],
                "non_preferred_output": [answer("R")],
            },
        ),
        ("grpo", {"prompt": [SYSTEM, *chat("Q")], "system": "T", "answer": "A"}),
    ],
)
def test_a_value_of_the_wrong_type_anywhere_in_a_record_gives_examples_or_a_reason(task, record):
    assert all(shown(record, task))
    refused = 0

    for changed in with_one_value_replaced(record):
        try:
            assert all(shown(changed, task)), changed
        except BadRecord:
            refused += 1

    assert refused


@pytest.mark.not_unit
def test_the_data_commands_say_which_columns_are_read(podctl):
    record = {"Question": "Q", "chosen": "C", "rejected": "R", "rating": 3, "system": None}
    write(podctl.folder, {"a.jsonl": encoded("a.jsonl", [record] * 50)})
    recipe = ["dpo", "--hardware", "cpu", "--set", "data={held_out: null, sources: [{files: a.jsonl}]}"]

    for command in ("preview", "check"):
        result = podctl.attempt("data", command, *recipe)
        said = " ".join(f"{result.stdout} {result.stderr}".split())
        assert (
            "data.sources.0: the model reads the columns Question, chosen, rejected, and not rating." in said
        )
