"""Post-training data: which tokens an example has, and which of them are trained on."""

import dataclasses
import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
from trainer.tasks.registry import encoding_of, pipeline_for

# Like Qwen 3's, it shows the reasoning only of the last turn.
FORGETFUL = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.content.split('|')[0] }}</think>{% endif %}"
    "{{ m.content.split('|')[-1] | trim + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Like Llama 2's, with spaces on both sides of an answer.
SPACED = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% else %}{%- generation %} {{ m.content }} {{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
)


def chat(*texts):
    return [
        {"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)
    ]


def shown(record, task="sft", tokenizer=BYTES, length=200, tally=None):
    """Each segment's text, with what is trained on in brackets."""
    recipe = make_recipe(task=task, data={"sequence_length": length})
    example = encoding_of(recipe.task)(recipe.stream, tokenizer).encode(
        record, Counter() if tally is None else tally
    )
    if example is None:
        return None
    inputs, targets, segments, positions, trained = example.fields
    texts = []
    for number in range(1, segments.max() + 1):
        own = segments == number
        assert positions[own].tolist() == list(range(own.sum()))
        assert targets[own][:-1].tolist() == inputs[own][1:].tolist()
        assert not trained[own][-1]
        runs = itertools.groupby(
            zip(inputs[own].tolist(), [0, *trained[own]], strict=False), lambda pair: pair[1]
        )
        parts = ((tokenizer.text_with_special([token for token, _ in run]), is_in) for is_in, run in runs)
        texts.append("".join(f"[{text}]" if is_in else text for text, is_in in parts))
    return texts


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(SMOL, Storage())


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
    assert Chat(smol).whole(messages).ids == peer("encode", SMOL, messages)
    assert Chat(smol).prompt(messages[:3]) == peer("encode", SMOL, messages[:3], True)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            FORGETFUL,
            "<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n[two<|im_end|>]\n<|im_start|>user\n"
            "three<|im_end|>\n<|im_start|>assistant\n[<think>so</think>four<|im_end|>]\n",
        ),
        (
            SPACED,
            "<|im_start|>[INST] one [/INST][ hm|two <|im_end|>]"
            "<|im_start|>[INST] three [/INST][ so|four <|im_end|>]",
        ),
    ],
    ids=["forgetful", "spaced"],
)
def test_the_ids_are_those_of_the_whole_chat_however_a_template_treats_its_turns(smol, template, expected):
    tokenizer, messages = (
        dataclasses.replace(smol, chat_template=template),
        chat("one", "hm|two", "three", "so|four"),
    )
    assert shown({"messages": messages}, tokenizer=tokenizer) == [expected]
    whole = expected.replace("[INST]", "{INST}").replace("[/INST]", "{/INST}")
    whole = whole.translate(str.maketrans("{}", "[]", "[]"))
    assert Chat(tokenizer).whole(messages).ids == smol.encode_with_special([whole])[0].tolist()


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
    assert shown(record, task, length=20, tally=(tally := Counter())) is None
    assert tally == {count: 1}


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"messages": [{"role": "narrator", "content": "a"}]}, "unknown role 'narrator'"),
        ({"messages": chat("Q")}, "no answer"),
        ({"messages": chat("Q", 5)}, "'content' is 5, not text"),
        ({"messages": "hello"}, "not a list of messages"),
        ({"text": "a"}, "the fields are text"),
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


def test_preview_marks_the_trained_tokens_and_counts_what_it_left_out(podctl):
    records = [{"messages": chat("Q [red]", "A")}, {"messages": chat("Q" * 99, "A")}]
    write(podctl.folder, {"a.jsonl": encoded("a.jsonl", records), "b.jsonl": encoded("b.jsonl", records[1:])})
    preview = ["data", "preview", "sft", "--hardware", "cpu", "--set"]
    data = "data={epochs: 1, sequence_length: 64, held_out: null, sources: [{files: %s.jsonl}]}"

    said = podctl(*preview, data % "a")

    assert "<s>user:⏎Q [red]⏎assistant:⏎⟦A</s>⟧⏎" in said
    assert "Examples left out, with no room for an answer, or with two equal ones: 1." in said
    assert "leaves no room for the answer in 1 " in podctl.fails(2, *preview, data % "b")


def test_a_template_and_roles_as_people_save_them_read_like_clean_ones(tmp_path):
    source = "{% for m in messages %}\n{{ m.role }}={{ m.content }};\n{% endfor %}\n"
    write(tmp_path, {"clean": source, "saved": "\ufeff" + source.replace("\n", "\r\n") + "  \r\n\r\n"})
    clean, saved = (
        load_tokenizer("bytes", Storage(), None, str(tmp_path / name)) for name in ("clean", "saved")
    )
    typed = [{"role": " User", "content": "a"}, {"role": "GPT", "content": "b"}]

    assert shown({"messages": typed}, tokenizer=saved) == shown({"messages": chat("a", "b")}, tokenizer=clean)
    assert shown({"messages": typed}, tokenizer=saved) == ["user=a;\n[assistant=b];\n"]
