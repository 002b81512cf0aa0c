"""Byte, Hugging Face and SentencePiece tokenizers behind one small type."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from trainer.data.sources.storage import Storage
from trainer.data.tokenization.files import TokenizerFiles, fetch_tokenizer
from trainer.spec.errors import RequestError
from trainer.spec.sources.files import (
    BYTE_VOCABULARY,
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    PLAIN_TEMPLATE,
    TOKENIZER_CONFIG,
)
from trainer.spec.text import decode, read_text

Ids = NDArray[np.integer]
Encode = Callable[[list[str]], Sequence[Ids]]

MAX_STOP_IDS = 8
BYTE_SPECIAL_TOKENS = {"<pad>": 256, "<s>": 257, "</s>": 258}
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_PLAIN = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Tokenizer:
    encode: Encode  # adds no special tokens, and takes their spellings for text
    encode_with_special: Encode  # takes a special token's spelling for that token, as a chat template needs
    decode: Callable[[list[int]], str]
    piece_of: Callable[[int], str]  # a token as the vocabulary spells it
    vocab_size: int
    start_id: int
    end_id: int
    leading_ids: tuple[int, ...]  # what it puts before a text of its own accord
    special_tokens: Mapping[int, str]
    special_by_name: Mapping[str, str]  # such as `eos_token`
    chat_template: str | None
    stop_ids: tuple[int, ...]  # by its files' own word
    digest: str  # of the file: the same wherever that was found
    revision: str | None = None  # the Hub commit, or a local file's digest
    files: TokenizerFiles | None = None

    def text_of(self, ids: Sequence[int]) -> str:
        """A model may have more rows than its tokenizer has tokens."""
        return self.decode([token for token in ids if token < self.vocab_size])

    def text_with_special(self, ids: Sequence[int]) -> str:
        """With the special tokens, which `decode` may leave out."""
        runs = itertools.groupby(ids, self.special_tokens.__contains__)
        return "".join(
            "".join(map(self.special_tokens.__getitem__, run)) if is_special else self.text_of(list(run))
            for is_special, run in runs
        )

    def encode_documents(self, documents: Sequence[Any]) -> list[NDArray[np.int32]]:
        """Each document, of text or of ids, between a start and an end token. Ids may have either."""
        encoded = iter(self.encode([document for document in documents if isinstance(document, str)]))
        bodies = [next(encoded) if isinstance(one, str) else self._without_bos_eos(one) for one in documents]
        start, end = np.array([self.start_id]), np.array([self.end_id])
        parts = [part for body in bodies for part in (start, body, end)]
        joined = np.concatenate(parts, dtype=np.int32) if parts else np.empty(0, np.int32)
        edges = np.cumsum([0, *(len(body) + 2 for body in bodies)]).tolist()
        return [joined[first:last] for first, last in itertools.pairwise(edges)]

    def _without_bos_eos(self, ids: Ids) -> Ids:
        ids = ids[1:] if ids[0] == self.start_id else ids
        return ids[:-1] if len(ids) and ids[-1] == self.end_id else ids


def _encode_with_special(encode: Encode, special_tokens: Mapping[str, int], texts: list[str]) -> list[Ids]:
    pattern = f"({'|'.join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or '(?!)'})"

    def encode_one(text: str) -> Ids:
        parts = enumerate(re.split(pattern, text))
        return np.concatenate(
            [np.array([special_tokens[part]]) if n % 2 else encode([part])[0] for n, part in parts]
        )

    return list(map(encode_one, texts))


def _encode_bytes(texts: list[str]) -> list[Ids]:
    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


BYTES = Tokenizer(
    encode=_encode_bytes,
    encode_with_special=functools.partial(_encode_with_special, _encode_bytes, BYTE_SPECIAL_TOKENS),
    decode=lambda ids: bytes(token for token in ids if token < 256).decode(errors="replace"),
    piece_of="<0x{:02X}>".format,
    vocab_size=BYTE_VOCABULARY,
    start_id=257,
    end_id=258,
    leading_ids=(257,),
    special_tokens={token: text for text, token in BYTE_SPECIAL_TOKENS.items()},
    special_by_name=dict(zip(("pad_token", "bos_token", "eos_token"), BYTE_SPECIAL_TOKENS, strict=True)),
    chat_template=_PLAIN,
    stop_ids=(258,),
    digest="bytes",
)


def load_tokenizer(
    name: str, storage: Storage, revision: str | None = None, chat_template: str | None = None
) -> Tokenizer:
    """Load a resolved recipe's tokenizer. With `revision`, load exactly that one or fail."""
    tokenizer = BYTES if name == "bytes" else _open(name, fetch_tokenizer(name, storage, revision))
    if chat_template is None:
        return tokenizer
    text = _PLAIN if chat_template == PLAIN_TEMPLATE else read_text(Path(storage.locate(chat_template)))
    # Jinja drops only one line break at the end, and an editor may leave more.
    return replace(tokenizer, chat_template=re.sub(r"\n\s*\Z", "\n", text))


def _open(name: str, files: TokenizerFiles) -> Tokenizer:
    try:
        config, generation = (
            dict(json.loads(files.beside.get(each, b"{}"))) for each in (TOKENIZER_CONFIG, GENERATION_CONFIG)
        )
        named = {
            key: _spelling(value)
            for key, value in config.items()
            if key.endswith("_token") and _spelling(value)
        }
        own = (_sentencepiece if files.name.lower().endswith(".model") else _hugging_face)(files.content)
        start_id = own.vocabulary.get(named["bos_token"]) if "bos_token" in named else own.start_id
        end_id = own.vocabulary.get(named["eos_token"]) if "eos_token" in named else own.end_id
        stop_ids = np.ravel(generation.get("eos_token_id") or []).astype(int).tolist()
        template = decode(files.beside.get(CHAT_TEMPLATE, b"")) or _template_in(config)
    except Exception as error:  # Both libraries raise plain Exceptions.
        raise RequestError(f"Cannot load the tokenizer {name}: {error}") from None
    if end_id is None:
        raise RequestError(
            f"The tokenizer {name} has no end-of-text token.",
            hint=f"Name one as eos_token in a {TOKENIZER_CONFIG} beside it.",
        )
    special = {*own.special_ids, start_id, end_id}
    special_tokens = {token: text for text, token in own.vocabulary.items() if token in special}
    return Tokenizer(
        own.encode,
        own.encode_with_special,
        own.decode,
        {token: text for text, token in own.vocabulary.items()}.__getitem__,
        vocab_size=max(own.vocabulary.values()) + 1,
        start_id=end_id if start_id is None else start_id,
        end_id=end_id,
        leading_ids=own.leading_ids,
        special_tokens=special_tokens,
        special_by_name={"eos_token": special_tokens[end_id]}
        | ({} if start_id is None else {"bos_token": special_tokens[start_id]})
        | named,
        chat_template=template,
        stop_ids=(end_id, *stop_ids),
        digest=files.digest,
        revision=files.commit or files.digest,
        files=files,
    )


def _spelling(named: Any) -> str:
    text = named.get("content") if isinstance(named, dict) else named
    return text if isinstance(text, str) else ""


def _template_in(config: dict[str, Any]) -> str | None:
    given = config.get("chat_template")
    return (
        {each["name"]: each["template"] for each in given}.get("default")
        if isinstance(given, list)
        else given
    )


class _Loaded(NamedTuple):
    encode: Encode
    encode_with_special: Encode
    decode: Callable[[list[int]], str]
    vocabulary: dict[str, int]
    special_ids: list[int]
    leading_ids: tuple[int, ...]
    start_id: int | None  # as the file itself suggests, like the next
    end_id: int | None


def _hugging_face(content: bytes) -> _Loaded:
    compiled = tokenizers.Tokenizer.from_str(decode(content)).compile()
    vocabulary = compiled.get_vocab()

    def encode(texts: list[str], *, special_is_text: bool = True, adds_special: bool = False) -> list[Any]:
        encodings = compiled.encode_batch(
            texts,
            add_special_tokens=adds_special,
            encode_special_tokens=special_is_text,
            padding=None,
            truncation=None,
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    special = [token for token, added in compiled.added_tokens.items() if added.special]
    bare, wrapped = (encode(["a"], adds_special=adds_special)[0].tolist() for adds_special in (False, True))
    return _Loaded(
        encode,
        functools.partial(encode, special_is_text=False),
        functools.partial(compiled.decode, skip_special_tokens=False),
        vocabulary,
        special,
        leading_ids=tuple(itertools.takewhile(lambda token: [token] != bare[:1], wrapped)),
        start_id=None,
        end_id=next((vocabulary[token] for token in _USUAL_END_TOKENS if token in vocabulary), None),
    )


def _sentencepiece(content: bytes) -> _Loaded:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=content)
    vocabulary = {model.id_to_piece(index): index for index in range(model.get_piece_size())}
    special_tokens = {text: token for text, token in vocabulary.items() if model.is_control(token)}
    start_id, end_id = (None if found < 0 else found for found in (model.bos_id(), model.eos_id()))

    def encode(texts: list[str]) -> list[Ids]:
        return [np.array(ids, np.int32) for ids in model.encode(texts)]

    leading = () if start_id is None else (start_id,)
    with_special = functools.partial(_encode_with_special, encode, special_tokens)
    return _Loaded(
        encode, with_special, model.decode, vocabulary, [*special_tokens.values()], leading, start_id, end_id
    )
