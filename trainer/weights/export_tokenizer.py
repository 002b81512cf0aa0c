"""A tokenizer as the files that transformers reads."""

import json
from typing import Any

from trainer.data.tokenization.tokenizer import BYTE_SPECIAL_TOKENS, Tokenizer
from trainer.spec.sources.files import CHAT_TEMPLATE, TOKENIZER_CONFIG


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    own = tokenizer.files
    is_json = not (own and own.name.lower().endswith(".model"))
    given = json.loads(own.beside.get(TOKENIZER_CONFIG, b"{}")) if own else {}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast" if is_json else "LlamaTokenizer",
        **tokenizer.special_by_name,
    }
    files = {"tokenizer.json" if is_json else "tokenizer.model": own.content if own else _byte_tokenizer()}
    if tokenizer.chat_template:  # In both places, for older and newer readers.
        given["chat_template"], files[CHAT_TEMPLATE] = (
            tokenizer.chat_template,
            tokenizer.chat_template.encode(),
        )
    return files | {TOKENIZER_CONFIG: json_file(config | given)}


def _byte_tokenizer() -> bytes:
    """A BPE with no merges and no characters, so that all text falls back on its bytes."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return json_file(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": token, "content": mark, **flags} for mark, token in BYTE_SPECIAL_TOKENS.items()
            ],
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [start, text],
                "pair": [start, text, start, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": {
                    "<s>": {"id": "<s>", "ids": [BYTE_SPECIAL_TOKENS["<s>"]], "tokens": ["<s>"]}
                },
            },
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
            "model": {
                "type": "BPE",
                "byte_fallback": True,
                "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)} | BYTE_SPECIAL_TOKENS,
                "merges": [],
            },
        }
    )


def json_file(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
