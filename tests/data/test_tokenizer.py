import json
import shutil

import pytest
from huggingface_hub import hf_hub_download

from tests.support.cli import ROOT
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import load_tokenizer
from trainer.spec.errors import RequestError
from trainer.spec.recipe.loader import read_recipe

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"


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
