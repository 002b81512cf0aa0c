"""Open a `tokenizer.json` or a SentencePiece model with its own library."""

import functools
import itertools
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

TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Amendments(NamedTuple):
    """The settings that transformers takes from the files beside a tokenizer's main one."""

    added_tokens: list[dict[str, Any]]  # as a `tokenizer.json` lists them
    # This says which texts between special tokens get a leading space: "first", "always" or "never".
    prefix: str


class LibraryTokenizer(NamedTuple):
    encode: Encode
    encode_with_special: Encode
    decode: Callable[[list[int]], str]
    vocabulary: dict[str, int]
    special_ids: list[int]
    leading_ids: tuple[int, ...]  # added before a text by default
    trailing_ids: tuple[int, ...]  # added after a text by default
    encoder_without: Callable[[Collection[str]], Encode]  # builds an encoder that never emits these tokens
    added_ids: Collection[int]  # tokens that are not in the trained vocabulary
    added_beside: Sequence[dict[str, Any]] = ()  # the amendments' tokens that were applied
    is_amended: bool = False


def encode_with_special(
    encode: Encode,
    tokens: Mapping[str, int],
    texts: list[str],
    *,
    added: Sequence[Mapping[str, Any]] = (),
    prefix: str = "never",
) -> list[Ids]:
    """Split each text at these tokens. A token in `added` may strip the whitespace beside it."""
    flags = {token["content"]: token for token in added}

    def spaces(text: str, side: str) -> str:
        return r"\s*" if flags.get(text, {}).get(side) else ""

    pattern = "|".join(
        spaces(text, "lstrip") + re.escape(text) + spaces(text, "rstrip")
        for text in sorted(tokens, key=len, reverse=True)
    )

    def encode_part(number: int, part: str) -> Ids:
        if number % 2:
            return np.array([tokens[part if part in tokens else part.strip()]])
        is_prefixed = prefix == "always" or (prefix == "first" and number == 0)
        return encode([f" {part}" if is_prefixed and part[:1] not in ("", " ") else part])[0]

    splits = (enumerate(re.split(f"({pattern or '(?!)'})", text)) for text in texts)
    return [np.concatenate(list(itertools.starmap(encode_part, parts))) for parts in splits]


def open_tokenizer_json(content: bytes, amendments: Amendments | None) -> LibraryTokenizer:
    compiled = tokenizers.Tokenizer.from_str(decode(content)).compile()
    vocabulary = compiled.get_vocab()
    added = amendments.added_tokens if amendments else []
    if new := [entry for entry in added if entry["content"] not in vocabulary]:
        settings = json.loads(decode(content))
        settings["added_tokens"] = [*(settings.get("added_tokens") or ()), *new]
        return open_tokenizer_json(json.dumps(settings).encode(), None)._replace(
            added_beside=new, is_amended=True
        )
    bare, wrapped = (_encode(compiled, ["a"], adds_special=adds)[0].tolist() for adds in (False, True))
    start = next((at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare), len(wrapped))
    return LibraryTokenizer(
        functools.partial(_encode, compiled),
        functools.partial(_encode, compiled, special_is_text=False),
        functools.partial(compiled.decode, skip_special_tokens=False),
        vocabulary,
        [token for token, added in compiled.added_tokens.items() if added.special],
        leading_ids=tuple(wrapped[:start]),
        trailing_ids=tuple(wrapped[start + len(bare) :]),
        encoder_without=functools.partial(_json_encoder_without, content),
        added_ids=frozenset(compiled.added_tokens),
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
    """Rename the tokens to text that never occurs, so that every id and score stays as it is."""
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


def open_sentencepiece(content: bytes, amendments: Amendments | None) -> LibraryTokenizer:
    import sentencepiece
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = sentencepiece.SentencePieceProcessor(model_proto=content)
    vocabulary = {model.id_to_piece(index): index for index in range(model.get_piece_size())}
    special = {text: token for text, token in vocabulary.items() if model.is_control(token)}
    leading, trailing = (() if token < 0 else (token,) for token in (model.bos_id(), model.eos_id()))
    added = amendments.added_tokens if amendments else []
    new = {entry["content"]: entry["id"] for entry in added if entry["content"] not in vocabulary}
    vocabulary |= new
    special |= {entry["content"]: vocabulary[entry["content"]] for entry in added if entry["special"]}
    new_words = {text: token for text, token in new.items() if text not in special}
    new_spellings = {token: text for text, token in new.items()}

    def encoder(processor: Any, tokens: Mapping[str, int], prefix: str = "never") -> Encode:
        def encode(texts: list[str]) -> list[Ids]:
            return [np.array(ids, np.int32) for ids in processor.encode(texts)]

        if not tokens:
            return encode
        return functools.partial(encode_with_special, encode, tokens, added=added, prefix=prefix)

    def processor_of(changed: Any) -> Any:
        return sentencepiece.SentencePieceProcessor(model_proto=changed.SerializeToString())

    def encoder_without(tokens: Collection[str]) -> Encode:
        changed = ModelProto.FromString(content)
        for piece in changed.pieces:
            if piece.piece in tokens and piece.type != piece.UNKNOWN:
                piece.type = piece.CONTROL
        return encoder(processor_of(changed), {text: new[text] for text in new_words if text not in tokens})

    def decode_ids(ids: list[int]) -> str:
        runs = itertools.groupby(ids, new_spellings.__contains__)
        return "".join(
            "".join(map(new_spellings.__getitem__, run)) if is_new else model.decode([*run])
            for is_new, run in runs
        )

    with_special, unprefixed = encoder(model, special | new_words), ModelProto.FromString(content)
    rules = unprefixed.normalizer_spec
    is_like_llamas = rules.add_dummy_prefix and not rules.remove_extra_whitespaces
    if amendments and is_like_llamas:  # The library would put a space after every special token.
        rules.add_dummy_prefix = False
        with_special = encoder(processor_of(unprefixed), special | new_words, amendments.prefix)
    return LibraryTokenizer(
        encoder(model, new_words),
        with_special,
        decode_ids,
        vocabulary,
        [*special.values()],
        leading,
        trailing,
        encoder_without,
        added_ids=frozenset(new_spellings),
        added_beside=[entry for entry in added if entry["special"] or entry["content"] in new],
        is_amended=bool(amendments and (added or is_like_llamas)),
    )
