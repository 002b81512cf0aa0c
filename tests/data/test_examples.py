"""Post-training data: which tokens an example has, and which of them are trained on."""

import dataclasses
import json
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import chat, shown
from tests.support.cli import write
from tests.support.corpus import make_recipe, on_hosts, until_empty
from tests.support.peer import SMOL
from tests.support.shards import encoded
from trainer.data.formats.reader import BadRecord
from trainer.data.sources.catalog import build_catalog
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.chat import Chat
from trainer.data.tokenization.tokenizer import BYTES, load_tokenizer
from trainer.spec.errors import RequestError
from trainer.tasks.registry import pipeline_for

pytestmark = pytest.mark.unit

# Like Llama 2's, with spaces on both sides of an answer.
SPACED = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% else %}{%- generation %} {{ m.content }} {{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(SMOL, Storage())


@pytest.mark.not_unit
@pytest.mark.slow
def test_a_real_template_without_generation_tags_trains_the_answers_and_their_ends_and_gives_transformers_ids(
    smol, peer
):
    messages = chat("Hi  there\n", "Hello!\n\n", "assistant", "Ålesund 🐟")

    (text,) = shown({"messages": messages}, tokenizer=smol)

    assert smol.special_by_name["pad_token"] == smol.special_by_name["eos_token"]
    assert text.endswith(
        "user\nHi  there\n<|im_end|>\n<|im_start|>assistant\n[Hello!\n\n<|im_end|>]\n"
        "<|im_start|>user\nassistant<|im_end|>\n<|im_start|>assistant\n[Ålesund 🐟<|im_end|>]\n"
    )
    assert text.count("[") == 2
    assert Chat(smol).answered(messages, [1, 3])[0].ids == peer("encode", SMOL, messages)
    assert Chat(smol).prompt(messages[:3]) == peer("encode", SMOL, messages[:3], True)


@pytest.mark.not_unit
def test_the_spaces_that_a_template_puts_around_an_answer_are_trained_on(smol):
    tokenizer = dataclasses.replace(smol, chat_template=SPACED)
    assert shown({"messages": chat("one", "two", "three", "four")}, tokenizer=tokenizer) == [
        "<|im_start|>[INST] one [/INST][ two <|im_end|>]<|im_start|>[INST] three [/INST][ four <|im_end|>]"
    ]


ONE_TURN = "<s>user:\nQ\nassistant:\n[A</s>]\n"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": chat("Q", "A")}, ONE_TURN),
        ({"messages": json.dumps(chat("Q", [{"type": "text", "text": "A"}]))}, ONE_TURN),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, ONE_TURN),
        ({"inputs": "Q", "targets": "A"}, ONE_TURN),
        ({"instruction": "Q", "input": "", "output": "A"}, ONE_TURN),
        ({"prompt": chat("Q"), "completion": "A"}, ONE_TURN),
        ({"prompt": "Q", "completion": " A"}, "<s>Q[ A</s>]"),
        ({"prompt": "[1]", "completion": ""}, "<s>[1][</s>]"),
        (
            {"prompt": chat("Q", "old", "R"), "completion": chat("", "A")[1:]},
            "<s>user:\nQ\nassistant:\nold</s>\nuser:\nR\nassistant:\n[A</s>]\n",
        ),
    ],
)
def test_every_layout_of_a_demonstration(record, expected):
    assert shown(record) == [expected]


HH = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
PAIR = ["<s>user:\nQ\nassistant:\n[I do</s>]", "<s>user:\nQ\nassistant:\n[I don't</s>]"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q:", "chosen": "yes", "rejected": "no"}, ["<s>Q:[yes</s>]", "<s>Q:[no</s>]"]),
        (
            {"chosen": f"{HH} I do", "rejected": f"{HH} I don't"},
            [f"<s>{HH}[ I do</s>]", f"<s>{HH}[ I don't</s>]"],
        ),
        ({"chosen": chat("Q", "I do"), "rejected": chat("Q", "I don't")}, PAIR),
        ({"prompt": "Q", "chosen": chat("Q", "I do"), "rejected": chat("Q", "I don't")}, PAIR),
        ({"prompt": chat("Q"), "chosen": "I do", "rejected": "I don't"}, PAIR),
    ],
)
def test_every_layout_of_a_pair(record, expected):
    assert shown(record, "dpo") == expected


def test_a_prompt_of_40_with_answers_of_4_and_60_fits_a_limit_of_64():
    record, tally = {"prompt": "x" * 9 + "p" * 30, "chosen": "c" * 3, "rejected": "r" * 59}, Counter()
    prompt = "xx" + "p" * 30
    assert shown(record, "dpo", length=64, tally=tally) == [f"{prompt}[ccc</s>]", f"{prompt}[{'r' * 32}]"]
    assert tally == {"truncated": 1}


@given(st.integers(1, 50), st.integers(0, 50), st.integers(0, 50), st.integers(4, 60))
def test_both_sides_of_a_pair_always_fit_with_one_prompt_and_an_answer(prompt, first, second, limit):
    record = {"prompt": "p" * prompt, "chosen": "c" + "x" * first, "rejected": "r" + "x" * second}
    (one, chosen), (other, rejected) = (text.split("[") for text in shown(record, "dpo", length=limit))
    assert one == other != ""
    assert chosen[0] + rejected[0] == "cr"
    for answer in (chosen, rejected):
        assert len(BYTES.encode_with_special([one + answer[:-1]])[0]) <= limit


@pytest.mark.parametrize(
    ("task", "record", "count"),
    [
        ("sft", {"prompt": "p" * 30, "completion": "a"}, "cut_off"),
        ("dpo", {"prompt": "p", "chosen": "x" * 30 + "a", "rejected": "x" * 30 + "b"}, "cut_off"),
        ("dpo", {"chosen": chat("Q", "A"), "rejected": chat("Q", "A")}, "identical"),
    ],
)
def test_an_example_with_nothing_to_learn_is_counted_and_left_out(task, record, count):
    assert shown(record, task, length=20, tally=(tally := Counter())) == []
    assert tally == {count: 1}


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"messages": [{"role": "narrator", "content": "a"}]}, "unknown role 'narrator'"),
        ({"messages": chat("Q")}, "no answer"),
        ({"messages": chat("Q", 5)}, "'content' is 5, not text"),
        ({"messages": "hello"}, "not a list of messages"),
        ({"body": "a"}, "has no chat, and no prompt with an answer; the only field is 'body'$"),
        ({"prompt": "Q", "completion": None}, r"the fields are 'prompt', 'completion' \(empty\)$"),
        ({f"f{number}": "a" for number in range(33)}, "'f28', 'f29' and 3 more$"),
    ],
)
def test_a_record_that_is_no_example_says_why(record, problem):
    with pytest.raises(BadRecord, match=problem):
        shown(record)


@pytest.mark.parametrize(
    ("template", "problem"), [(None, "has no chat template"), ("\n{% if %}", "Line 2 of")]
)
def test_a_chat_needs_a_template(template, problem):
    with pytest.raises(RequestError, match=problem):
        shown({"messages": chat("Q", "A")}, tokenizer=dataclasses.replace(BYTES, chat_template=template))


@pytest.mark.parametrize(("task", "name"), [("sft", "a.parquet"), ("dpo", "a.jsonl"), ("grpo", "a.jsonl")])
def test_an_epoch_has_each_example_once_on_any_number_of_hosts_and_resumes_anywhere(tmp_path, task, name):
    records = [
        {"prompt": chat(f"q{n}"), "completion": "a" * (n % 30), "chosen": "c" * (n % 30), "rejected": "r"}
        for n in range(200)
    ]
    recipe = make_recipe(
        [{"files": str(write(tmp_path, {name: encoded(name, records)}) / name)}],
        task=task,
        data={"lanes": 4, "epochs": 1, "shuffle_window": 16},
        train={"batch_size": 8},
        rl={"reward_function": "a.py:f", "max_new_tokens": 100},
    )
    pipeline = pipeline_for(recipe.stream, build_catalog(recipe.stream, Storage()), BYTES, Storage())

    batches = until_empty(on_hosts(pipeline))
    resumed = until_empty(on_hosts(pipeline, 2, json.loads(json.dumps(batches[2].positions))))

    np.testing.assert_equal(
        [dict(each.fields) for each in resumed], [dict(each.fields) for each in batches[3:]]
    )
    texts = [
        BYTES.text_with_special(inputs[segments == number].tolist())
        for batch in batches
        for inputs, segments in zip(batch.fields["inputs"], batch.fields["segments"], strict=True)
        for number in range(1, segments.max() + 1)
    ]
    assert Counter(text.split("\n")[1] for text in texts) == {
        f"q{n}": 1 + (task == "dpo") for n in range(200)
    }


@pytest.mark.not_unit
def test_preview_marks_the_trained_tokens_and_counts_what_it_left_out(podctl):
    records = [{"messages": chat("Q [red]", "A")}, {"messages": chat("Q" * 99, "A")}]
    write(podctl.folder, {"a.jsonl": encoded("a.jsonl", records), "b.jsonl": encoded("b.jsonl", records[1:])})
    preview = ["data", "preview", "sft", "--hardware", "cpu", "--set"]
    data = "data={epochs: 1, sequence_length: 64, held_out: null, sources: [{files: %s.jsonl}]}"

    said = podctl(*preview, data % "a")

    assert "<s>user:⏎Q [red]⏎assistant:⏎⟦A</s>⟧⏎" in said
    assert "warning: 1 example was left out, summed over all passes through the data." in said
    assert "Raise data.sequence_length (64) to keep examples with no room for an answer." in said
    assert "two answers" not in said
    assert "the model reads the column messages." in podctl.attempt(*preview, data % "a").stderr
    assert re.search(r"\n +source +records read, over all passes *\n0 +a +2 *\n", said)
    assert "leaves no room for the answer in 1 " in podctl.fails(2, *preview, data % "b")


@pytest.mark.not_unit
def test_preview_abridges_only_a_long_part_and_says_by_how_much(podctl):
    prompts = ["near " * 60, "far-flung " * 70]
    write(podctl.folder, {"a.jsonl": encoded("a.jsonl", [{"messages": chat(text, "A")} for text in prompts])})
    data = "data={epochs: 1, sequence_length: 1024, held_out: null, sources: [{files: a.jsonl}]}"

    said = " ".join(
        podctl("data", "preview", "sft", "--hardware", "cpu", "--rows", 99, "--set", data).split()
    )

    assert prompts[0].strip() in said
    (hidden,) = re.findall(r"far-flung \[… (\d+) characters not shown …\] far-flung", said)
    assert int(hidden) == len("far-flung ") * (70 - said.count("far-flung")) + 1


@pytest.mark.not_unit
def test_check_counts_each_example_that_is_left_out_or_shortened_once(podctl):
    pairs = [
        *({"prompt": f"Q{n}", "chosen": "A", "rejected": "B"} for n in range(9)),
        *({"prompt": f"Q{n}", "chosen": "A", "rejected": "A"} for n in range(2)),
        *({"prompt": f"Q{n}", "chosen": "A" * 99, "rejected": "B"} for n in range(3)),
        {"prompt": "Q", "chosen": "A" * 99 + "B", "rejected": "A" * 99 + "C"},
    ]
    chats = [{"messages": chat(prompt, "A")} for prompt in ("Q", "Q" * 99)]
    write(podctl.folder, {"dpo.jsonl": encoded(".jsonl", pairs), "sft.jsonl": encoded(".jsonl", chats)})
    data = "data={epochs: 3, sequence_length: 64, held_out: null, sources: [{files: %s.jsonl}]}"

    dpo, sft = (
        " ".join(podctl("data", "check", task, "--hardware", "cpu", "--set", data % task).split())
        for task in ("dpo", "sft")
    )

    assert "left out 1 example with no room for an answer" in dpo
    assert "left out 2 pairs whose two answers are the same shortened 3 examples longer than" in dpo
    assert "Raise data.sequence_length (64) to keep long examples whole." in dpo
    assert "left out 1 example with no room for an answer epochs 3 (the passes that the run makes" in sft
    assert "or somewhat later, since padding is not counted." in sft
    assert "shortened" not in sft


def test_a_template_and_roles_as_people_save_them_read_like_clean_ones(tmp_path):
    source = "{% for m in messages %}\n{{ m.role }}={{ m.content }};\n{% endfor %}\n"
    write(tmp_path, {"clean": source, "saved": "\ufeff" + source.replace("\n", "\r\n") + "  \r\n\r\n"})
    clean, saved = (
        load_tokenizer("bytes", Storage(), None, str(tmp_path / name)) for name in ("clean", "saved")
    )
    typed = [{"role": " User", "content": "a"}, {"role": "GPT", "content": "b"}]

    assert shown({"messages": typed}, tokenizer=saved) == shown({"messages": chat("a", "b")}, tokenizer=clean)
    assert shown({"messages": typed}, tokenizer=saved) == ["user=a;\n[assistant=b;]\n"]
