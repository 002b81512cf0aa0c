import json
import shutil

import pytest
from huggingface_hub import hf_hub_download

from tests.support.cli import ROOT
from trainer.data.storage import Storage
from trainer.data.tokenizer import load_tokenizer
from trainer.spec.errors import RequestError
from trainer.spec.loader import read_recipe

GPT2 = "openai-community/gpt2"


def test_the_shipped_recipes_tokenizer_loads_without_an_account():
    name = read_recipe(ROOT / "recipes" / "llama.yml").resolve().recipe.tokenizer
    tokenizer = load_tokenizer(name, Storage())

    assert (tokenizer.vocab_size, tokenizer.end_id) == (49152, 0)
    assert tokenizer.end_id not in tokenizer.encode("a page about <|endoftext|>")
    assert load_tokenizer(name, Storage(), tokenizer.revision).encode("pod") == tokenizer.encode("pod")


def test_a_local_tokenizer_is_pinned_by_its_content(tmp_path):
    shutil.copy(hf_hub_download(GPT2, "tokenizer.json"), tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "!"}}))
    tokenizer = load_tokenizer(str(tmp_path), Storage())
    assert (tokenizer.encode("Hello world"), tokenizer.start_id, tokenizer.end_id) == ([15496, 995], 0, 50256)

    with (tmp_path / "tokenizer.json").open("a") as file:
        file.write("\n")
    with pytest.raises(RequestError, match="changed since"):
        load_tokenizer(str(tmp_path), Storage(), tokenizer.revision)


def test_a_file_that_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(RequestError, match="Cannot load the tokenizer"):
        load_tokenizer(str(tmp_path), Storage())
