"""Describe the byte tokenizer or a SentencePiece model as the `tokenizer.json` that it lacks.

transformers can convert a SentencePiece model itself, but by rules that depend on the model's family.
"""

import base64
import re
from collections.abc import Mapping
from typing import Any

from trainer.data.tokenization.libraries import TOKEN_FLAGS
from trainer.data.tokenization.tokenizer import Tokenizer

_SPACE = "▁"
_JOIN_BYTES = [{"type": "ByteFallback"}, {"type": "Fuse"}]


def describe_tokenizer(tokenizer: Tokenizer) -> dict[str, Any]:
    special, flags = tokenizer.special_tokens, dict.fromkeys(TOKEN_FLAGS, False)
    entries = {token: flags | {"content": text, "special": True} for token, text in special.items()}
    entries |= {token: entry | {"normalized": False} for token, entry in tokenizer.added_beside.items()}
    starts = {special[token]: token for token in tokenizer.leading_ids}
    start = [{"SpecialToken": {"id": text, "type_id": 0}} for text in starts]
    first, second = ([*start, {"Sequence": {"id": name, "type_id": 0}}] for name in "AB")
    files = tokenizer.files
    return {
        "version": "1.0",
        "added_tokens": [{"id": token, **entries[token]} for token in sorted(entries)],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": first,
            "pair": first + second,
            "special_tokens": {
                text: {"id": text, "ids": [token], "tokens": [text]} for text, token in starts.items()
            },
        },
        **(_describe_sentencepiece(tokenizer, files.content) if files else _describe_bytes(special)),
    }


def _describe_bytes(special: Mapping[int, str]) -> dict[str, Any]:
    """Describe a BPE with no merges and no characters, so that all text falls back to its bytes."""
    vocabulary = {special.get(token, f"<0x{token:02X}>"): token for token in range(max(special) + 1)}
    return {
        "decoder": {"type": "Sequence", "decoders": _JOIN_BYTES},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
    }


def _describe_sentencepiece(tokenizer: Tokenizer, content: bytes) -> dict[str, Any]:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(content)
    rules, scheme = proto.normalizer_spec, _prefix_scheme(tokenizer)
    normalizers: list[dict[str, Any]] = []
    if table := rules.precompiled_charsmap:
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    if rules.remove_extra_whitespaces:
        normalizers.append(_replace({"Regex": r"\A +| +\z| +(?= )"}, ""))
    if scheme is None:
        normalizers.append({"type": "Prepend", "prepend": " "})
    steps = [
        {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme or "never", "split": False}
    ]
    # SentencePiece finds these wherever they stand, and never merges them with their neighbours.
    if whole := [entry.piece for entry in proto.pieces if entry.type == entry.USER_DEFINED]:
        pattern = {"Regex": "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))}
        steps.append({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False})
    strip = {"type": "Strip", "content": " ", "start": int(rules.add_dummy_prefix), "stop": 0}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": {"type": "Sequence", "decoders": [_replace({"String": _SPACE}, " "), *_JOIN_BYTES, strip]},
        "model": {"byte_fallback": proto.trainer_spec.byte_fallback, **_model(proto, bool(whole))},
    }


def _prefix_scheme(tokenizer: Tokenizer) -> str | None:
    """Probe which texts get a space before them. None means all do, even one that begins with a space."""
    after_end = tokenizer.special_tokens[tokenizer.end_id] + "a"
    first, later, spaced = (ids.tolist() for ids in tokenizer.encode_with_special(["a", after_end, " a"]))
    if not tokenizer.piece_of(first[0]).startswith(_SPACE):
        return "never"
    if later[1:] != first:
        return "first"
    return "always" if spaced == first else None


def _model(proto: Any, has_whole_pieces: bool) -> dict[str, Any]:
    pieces, spec = proto.pieces, proto.trainer_spec
    if spec.model_type != spec.BPE:
        return {
            "type": "Unigram",
            "unk_id": spec.unk_id,
            "vocab": [[entry.piece, entry.score] for entry in pieces],
        }
    scores = {entry.piece: entry.score for entry in pieces if entry.type == entry.NORMAL}
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    halves = ([piece[:cut], piece[cut:]] for piece in ranked for cut in range(1, len(piece)))
    return {
        "type": "BPE",
        "unk_token": pieces[spec.unk_id].piece,
        "fuse_unk": True,
        "ignore_merges": has_whole_pieces,
        "vocab": {entry.piece: token for token, entry in enumerate(pieces)},
        "merges": [pair for pair in halves if pair[0] in scores and pair[1] in scores],
    }


def _replace(pattern: dict[str, str], content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": pattern, "content": content}
