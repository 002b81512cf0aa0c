"""Make small tokenizers in the forms that people publish, and see the ids that a task trains on."""

import io
import json
from collections import Counter

import sentencepiece

from tests.support.cli import write
from tests.support.corpus import documents, make_recipe
from trainer.data.stream.batch import FIELDS
from trainer.tasks.registry import encoding_of

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
FIRST_SPECIAL = 259
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_LETTERS = [*map(chr, _PRINTABLE), *(chr(256 + n) for n in range(256 - len(_PRINTABLE)))]


def write_tokenizer(folder, special=SPECIAL, settings=(), **config):
    """Like SmolLM2's, it splits off digits, which the class in its config does not, and pads with its end."""
    merges = [["Ċ", "Ċ"], ["1", "2"], ["Ġ", "a"]]
    vocabulary = {token: n for n, token in enumerate([*_LETTERS, *map("".join, merges), *special])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    main = {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[token], "content": token, **flags} for token in special],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, to_bytes],
        },
        "decoder": to_bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    usual = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": 16, "chat_template": CHATML}
    usual |= dict.fromkeys(("eos_token", "pad_token"), special[-1])
    files = {"tokenizer.json": main | dict(settings), "tokenizer_config.json": usual | config}
    return write(folder, {name: json.dumps(value) for name, value in files.items()})


def write_sentencepiece(folder, added_as, config, **training):
    """ChatML's tokens come after its 300, in `added_tokens.json` or in `added_tokens_decoder`."""
    like_llamas = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents(200)),
        model_writer=(model := io.BytesIO()),
        vocab_size=300,
        minloglevel=2,
        num_threads=1,
        **like_llamas | {"remove_extra_whitespaces": False} | training,
    )
    added = {"<|im_start|>": 300, "<|im_end|>": 301}
    config = config | {
        "tokenizer_class": "LlamaTokenizer",
        "chat_template": CHATML,
        "eos_token": "<|im_end|>",
    }
    files = {"tokenizer.model": model.getvalue()}
    if added_as == "added_tokens.json":
        files[added_as] = json.dumps(added)
    else:
        config[added_as] = {token: {"content": text, "special": True} for text, token in added.items()}
    return write(folder, files | {"tokenizer_config.json": json.dumps(config)})


def trained_ids(tokenizer, task, record):
    """Return the ids of each sequence that the task makes of this record."""
    spec = make_recipe([{"files": "unread.jsonl"}], task=task, data={"sequence_length": 4096}).stream
    (example,) = encoding_of(task)(spec, tokenizer).encode(record, Counter())
    fields = dict(zip(FIELDS, example.fields, strict=False))
    return [fields["inputs"][fields["segments"] == n].tolist() for n in sorted(set(fields["segments"]))]
