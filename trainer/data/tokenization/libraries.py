"""Open a `tokenizer.json` or a SentencePiece model with its own library."""

import functools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from trainer.spec.text import decode

Ids = NDArray[np.integer]
Encode = Callable[[list[str]], Sequence[Ids]]


class Loaded(NamedTuple):
    encode: Encode
    encode_with_special: Encode
    decode: Callable[[list[int]], str]
    vocabulary: dict[str, int]
    special_ids: list[int]
    leading_ids: tuple[int, ...]  # what it puts before a text of its own accord
    trailing_ids: tuple[int, ...]  # and after
    encoder_without: Callable[[Collection[str]], Encode]  # one that never gives these tokens


def encode_with_special(encode: Encode, special_tokens: Mapping[str, int], texts: list[str]) -> list[Ids]:
    pattern = f"({'|'.join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or '(?!)'})"

    def encode_one(text: str) -> Ids:
        parts = enumerate(re.split(pattern, text))
        return np.concatenate(
            [np.array([special_tokens[part]]) if n % 2 else encode([part])[0] for n, part in parts]
        )

    return list(map(encode_one, texts))


def open_tokenizer_json(content: bytes) -> Loaded:
    compiled = tokenizers.Tokenizer.from_str(decode(content)).compile()
    bare, wrapped = (_encode(compiled, ["a"], adds_special=adds)[0].tolist() for adds in (False, True))
    start = next((at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare), len(wrapped))
    return Loaded(
        functools.partial(_encode, compiled),
        functools.partial(_encode, compiled, special_is_text=False),
        functools.partial(compiled.decode, skip_special_tokens=False),
        compiled.get_vocab(),
        [token for token, added in compiled.added_tokens.items() if added.special],
        leading_ids=tuple(wrapped[:start]),
        trailing_ids=tuple(wrapped[start + len(bare) :]),
        encoder_without=functools.partial(_json_encoder_without, content),
    )


def _encode(
    compiled: Any, texts: list[str], *, special_is_text: bool = True, adds_special: bool = False
) -> list[Any]:
    encodings = compiled.encode_batch(
        texts,
        add_special_tokens=adds_special,
        encode_special_tokens=special_is_text,
        padding=None,
        truncation=None,
    )
    return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]


def _json_encoder_without(content: bytes, tokens: Collection[str]) -> Encode:
    """They are renamed to what no text spells, so that every id and score stays as it is."""
    settings = json.loads(decode(content))
    model = settings["model"]

    def renamed(token: str) -> str:
        return f"\uffff{token}\ufffe" if token in tokens else token

    if isinstance(model["vocab"], list):  # Unigram
        model["vocab"] = [[renamed(token), score] for token, score in model["vocab"]]
    else:
        model["vocab"] = {renamed(token): index for token, index in model["vocab"].items()}
    if model.get("unk_token"):
        model["unk_token"] = renamed(model["unk_token"])
    if "merges" in model:
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [
            pair for pair in pairs if not any(part in tokens for part in (*pair, "".join(pair)))
        ]
    for added in settings.get("added_tokens") or ():
        if added["content"] in tokens:
            added |= {"content": renamed(added["content"]), "special": True}
    settings["post_processor"] = None
    return functools.partial(_encode, tokenizers.Tokenizer.from_str(json.dumps(settings)).compile())


def open_sentencepiece(content: bytes) -> Loaded:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=content)
    vocabulary = {model.id_to_piece(index): index for index in range(model.get_piece_size())}
    special_tokens = {text: token for text, token in vocabulary.items() if model.is_control(token)}
    leading, trailing = (() if found < 0 else (found,) for found in (model.bos_id(), model.eos_id()))

    def encode(texts: list[str]) -> list[Ids]:
        return [np.array(ids, np.int32) for ids in model.encode(texts)]

    def encoder_without(tokens: Collection[str]) -> Encode:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        changed = ModelProto.FromString(content)
        for piece in changed.pieces:
            if piece.piece in tokens and piece.type != piece.UNKNOWN:
                piece.type = piece.CONTROL
        return open_sentencepiece(changed.SerializeToString()).encode

    with_special = functools.partial(encode_with_special, encode, special_tokens)
    special_ids = [*special_tokens.values()]
    return Loaded(
        encode, with_special, model.decode, vocabulary, special_ids, leading, trailing, encoder_without
    )
