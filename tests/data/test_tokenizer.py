import json
import random
import shutil

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download

from tests.support.cli import ROOT
from tests.support.peer import SMOL
from trainer.data.sources.conventions import DEFAULT_CONVENTIONS, LAYOUT_2_CONVENTIONS
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import load_tokenizer
from trainer.spec.errors import RequestError
from trainer.spec.recipe.loader import read_recipe

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
BERT, ROBERTA, XLM = "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"


def test_the_shipped_recipes_tokenizer_loads_without_an_account():
    name = read_recipe(ROOT / "recipes" / "llama.yml").resolve().recipe.tokenizer
    tokenizer = load_tokenizer(name, Storage())

    assert (tokenizer.vocab_size, tokenizer.end_id) == (49152, 0)
    assert tokenizer.end_id not in tokenizer.encode(["a page about <|endoftext|>"])[0]
    assert load_tokenizer(name, Storage(), tokenizer.revision).digest == tokenizer.digest


def test_a_local_tokenizer_is_pinned_by_its_content(tmp_path):
    shutil.copy(hf_hub_download(GPT2, "tokenizer.json"), tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "!"}}))
    tokenizer = load_tokenizer(str(tmp_path), Storage())
    assert tokenizer.encode_documents(["Hello world"])[0].tolist() == [0, 15496, 995, 50256]

    with (tmp_path / "tokenizer.json").open("a") as file:
        file.write("\n")
    with pytest.raises(RequestError, match="changed since"):
        load_tokenizer(str(tmp_path), Storage(), tokenizer.revision)


def test_sentencepiece_gives_the_ids_of_the_same_models_tokenizer_json(tmp_path):
    shutil.copy(hf_hub_download(T5, "spiece.model"), tmp_path / "spiece.model")
    texts = ["Hello, sharded world.", "A lane reads its share"]
    converted = load_tokenizer(T5, Storage())

    for name in (tmp_path, tmp_path / "spiece.model"):
        tokenizer = load_tokenizer(str(name), Storage())
        framed = [ids.tolist() for ids in tokenizer.encode_documents(texts)]
        assert framed == [ids.tolist() for ids in converted.encode_documents(texts)]
        assert tokenizer.decode(framed[0][1:-1]) == texts[0]
        assert tokenizer.end_id not in tokenizer.encode(["</s>"])[0]


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_file_that_is_no_tokenizer_is_refused(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(RequestError, match="Cannot load the tokenizer"):
        load_tokenizer(str(tmp_path), Storage())


AWKWARD = [
    "word",
    "Word",
    "don't",
    "før",
    "e\u0301",
    "İ",
    "ǅ",
    "ﬁ",
    "東京",
    "한글",
    "سلام",
    "😀",
    "👩‍🔬",
    "3.14",
    "\uff11\uff12",
]
AWKWARD += [
    " ",
    "  ",
    "\t",
    "\n",
    "\r\n",
    "\xa0",
    "\u200b",
    "\u3000",
    "\ufeff",
    "\ufffd",
    "\0",
    "\x1b",
    "\x85",
    "\u2028",
]
AWKWARD += ["<", ">", "</", "[", "]", "|", "##", "▁", "Ġ", "<0x41>", "...", "x" * 120]


@pytest.mark.parametrize("name", [GPT2, SMOL, T5, XLM, BERT])
@pytest.mark.long_except(GPT2, T5, BERT)
def test_a_documents_own_ids_are_those_of_transformers(peer, name):
    rng = random.Random(0)
    texts = ["".join(rng.choices(AWKWARD, k=rng.randint(1, 12))) for _ in range(2000)]

    ours = [ids[1:-1].tolist() for ids in load_tokenizer(name, Storage()).encode_documents(texts)]

    # For this one, AutoTokenizer picks GPT-2's class, which drops the file's rule for digits.
    theirs = peer("encode_bare", name, "PreTrainedTokenizerFast" if name == SMOL else "AutoTokenizer", texts)
    differing = [text for text, own, other in zip(texts, ours, theirs, strict=True) if own != other]
    assert not differing


@pytest.mark.parametrize(
    ("name", "edges"), [(BERT, ["[CLS]", "[SEP]"]), (ROBERTA, ["<s>", "</s>"]), (T5, ["</s>", "</s>"])]
)
def test_a_document_lies_between_the_tokens_that_its_tokenizer_adds_and_holds_no_other(name, edges):
    tokenizer = load_tokenizer(name, Storage())
    spelled = [text for text in tokenizer.special_tokens.values() if "unk" not in text.lower()]

    (ids,) = tokenizer.encode_documents([f"old {' '.join(spelled)}{''.join(spelled)} \uff1c/s\uff1e new"])

    assert [tokenizer.piece_of(token) for token in ids if tokenizer.piece_of(token) in spelled] == edges
    assert "/" in tokenizer.decode(ids[1:-1].tolist())
    assert tokenizer.end_id in tokenizer.encode_with_special([f"a{edges[1]}"])[0]


def test_the_config_comes_before_the_special_tokens_map_and_that_before_the_tokenizer(tmp_path):
    shutil.copy(hf_hub_download(BERT, "tokenizer.json"), tmp_path)
    (tmp_path / "special_tokens_map.json").write_text(
        '{"bos_token": "[MASK]", "eos_token": {"content": "[PAD]"}}'
    )
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": null, "eos_token": "[unused1]"}')
    tokenizer = load_tokenizer(str(tmp_path), Storage())
    assert [tokenizer.piece_of(token) for token in (tokenizer.start_id, tokenizer.end_id)] == [
        "[MASK]",
        "[unused1]",
    ]


def test_ids_that_were_prepared_with_the_former_start_token_get_the_present_one():
    former, present = (
        load_tokenizer(BERT, Storage(), conventions=conventions)
        for conventions in (LAYOUT_2_CONVENTIONS, DEFAULT_CONVENTIONS)
    )
    (prepared,) = former.encode_documents(["hello"])
    assert (prepared.tolist(), present.encode_documents([prepared])[0].tolist()) == (
        [102, 7592, 102],
        [101, 7592, 102],
    )


@pytest.mark.parametrize("kind", ["sentencepiece", "BPE", "WordLevel"])
def test_an_end_token_that_the_model_itself_would_find_stays_text(tmp_path, kind):
    if kind == "sentencepiece":
        lines, options = iter(["a <e> b", "<b>e"] * 9), {"vocab_size": 10, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            model_prefix=tmp_path / "tokenizer",
            user_defined_symbols=["<e>"],
            hard_vocab_limit=False,
            **options,
        )
    else:
        vocabulary = {token: index for index, token in enumerate(["?", "<", "e", ">", "<e", "<e>"])}
        model = {"type": kind, "vocab": vocabulary, "unk_token": "?"} | (
            {"merges": ["< e", "<e >"]} if kind == "BPE" else {}
        )
        (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<e>"}')

    former, present = (
        load_tokenizer(str(tmp_path), Storage(), conventions=conventions)
        for conventions in (LAYOUT_2_CONVENTIONS, DEFAULT_CONVENTIONS)
    )

    assert former.end_id in former.encode(["<e>"])[0]
    assert present.end_id not in present.encode(["<e>"])[0]
