"""Byte, Hugging Face and SentencePiece tokenizers behind one small type."""

import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.sources.conventions import DEFAULT_CONVENTIONS, Conventions
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.files import TokenizerFiles, fetch_tokenizer
from trainer.data.tokenization.libraries import (
    TOKEN_FLAGS,
    Amendments,
    Encode,
    Ids,
    LibraryTokenizer,
    encode_with_special,
    open_sentencepiece,
    open_tokenizer_json,
)
from trainer.spec.errors import RequestError
from trainer.spec.sources.files import (
    ADDED_TOKENS,
    BYTE_VOCABULARY,
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    PLAIN_TEMPLATE,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    TOOL_TEMPLATE,
)
from trainer.spec.text import decode, read_text

MAX_STOP_IDS = 8
BYTE_SPECIAL_TOKENS = {"<pad>": 256, "<s>": 257, "</s>": 258}
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<.+>|\[.+\]")
_PLAIN = (
    "{{ bos_token }}{% if tools %}{{ 'tools:\\n' + tools | tojson + '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role + ':\\n' }}"
    "{% if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}"
    "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
# A revision has this suffix if the files beside the main one change its ids. A run that began without those
# files has fewer rows in its embedding, so it resumes without them.
_AMENDED = "+amended"


@dataclass(frozen=True)
class Tokenizer:
    encode: Encode  # adds no special tokens, and treats their spellings as plain text
    encode_with_special: Encode  # parses special tokens in the text, as a chat template needs
    decode: Callable[[list[int]], str]
    piece_of: Callable[[int], str]  # a token as the vocabulary spells it
    vocab_size: int
    start_id: int
    end_id: int
    leading_ids: tuple[int, ...]  # added before a text by default
    special_tokens: Mapping[int, str]
    special_by_name: Mapping[str, str]  # such as `eos_token`
    chat_template: str | None
    stop_ids: tuple[int, ...]  # the ones that its files name
    digest: str  # the SHA-256 of the main file
    revision: str | None = None  # the Hub commit, or a local file's digest
    files: TokenizerFiles | None = None
    # These are the start and the end token in prepared data of version 1.
    former_ids: tuple[int | None, int | None] = (None, None)
    added_ids: Collection[int] = ()  # tokens that are not in the trained vocabulary
    # The files beside the main one add these tokens. They are described as in a `tokenizer.json`.
    added_beside: Mapping[int, dict[str, Any]] = field(default_factory=dict)
    template_name: str = "the chat template `plain`"  # for error messages
    tool_template: str | None = None  # It renders the chats that have tools.
    template_variables: Mapping[str, Any] = field(default_factory=dict)  # from the recipe

    def text_of(self, ids: Sequence[int]) -> str:
        """Decode, skipping ids beyond the vocabulary, since a model's embedding may have more rows."""
        return self.decode([token for token in ids if token < self.vocab_size])

    def text_with_special(self, ids: Sequence[int]) -> str:
        runs = itertools.groupby(ids, self.special_tokens.__contains__)
        return "".join(
            "".join(map(self.special_tokens.__getitem__, run)) if is_special else self.text_of(list(run))
            for is_special, run in runs
        )

    def encode_documents(self, documents: Sequence[Any]) -> list[NDArray[np.int32]]:
        """Return each document's ids between a start and an end token. Stored ids may have either already."""
        encoded = iter(self.encode([document for document in documents if isinstance(document, str)]))
        bodies = [next(encoded) if isinstance(doc, str) else self._without_bos_eos(doc) for doc in documents]
        start, end = np.array([self.start_id]), np.array([self.end_id])
        parts = [part for body in bodies for part in (start, body, end)]
        joined = np.concatenate(parts, dtype=np.int32) if parts else np.empty(0, np.int32)
        edges = np.cumsum([0, *(len(body) + 2 for body in bodies)]).tolist()
        return [joined[first:last] for first, last in itertools.pairwise(edges)]

    def _without_bos_eos(self, ids: Ids) -> Ids:
        ids = ids[1:] if ids[0] in (self.start_id, self.former_ids[0]) else ids
        return ids[:-1] if len(ids) and ids[-1] in (self.end_id, self.former_ids[1]) else ids


def _encode_bytes(texts: list[str]) -> list[Ids]:
    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def _decode_bytes(ids: list[int]) -> str:
    return bytes(token for token in ids if token < 256).decode(errors="replace")


BYTES = Tokenizer(
    encode=_encode_bytes,
    encode_with_special=functools.partial(encode_with_special, _encode_bytes, BYTE_SPECIAL_TOKENS),
    decode=_decode_bytes,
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
    name: str,
    storage: Storage,
    revision: str | None = None,
    chat_template: str | None = None,
    template_variables: Mapping[str, Any] | None = None,
    *,
    conventions: Conventions = DEFAULT_CONVENTIONS,
) -> Tokenizer:
    """Load a resolved recipe's tokenizer. With `revision`, load exactly that one or fail."""
    tokenizer = BYTES
    if name != "bytes":
        files = fetch_tokenizer(name, storage, revision and revision.removesuffix(_AMENDED))
        is_amended = conventions.reads_token_lists and (revision is None or revision.endswith(_AMENDED))
        tokenizer = _open(name, files, conventions, is_amended=is_amended)
    tokenizer = replace(tokenizer, template_variables=template_variables or {})
    if chat_template is None:
        return tokenizer
    text = _PLAIN if chat_template == PLAIN_TEMPLATE else read_text(Path(storage.locate(chat_template)))
    # Jinja drops only one line break at the end, and an editor may leave more.
    text, label = re.sub(r"\n\s*\Z", "\n", text), f"the chat template `{Path(chat_template).name}`"
    return replace(tokenizer, chat_template=text, template_name=label, tool_template=None)


def _open(name: str, files: TokenizerFiles, conventions: Conventions, *, is_amended: bool) -> Tokenizer:
    try:
        config, mapped, generation = (
            dict(json.loads(files.beside.get(file, b"{}")))
            for file in (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, GENERATION_CONFIG)
        )
        amendments = _amendments(files, config) if is_amended else None
        open_main = open_sentencepiece if files.is_sentencepiece else open_tokenizer_json
        loaded = open_main(files.content, amendments)
        named = _named_in(config)
        former = _start_and_end(loaded, named, trusts_additions=files.is_sentencepiece)
        if conventions.reads_token_lists:
            named = _named_in(mapped) | named
        trusts_additions = files.is_sentencepiece or conventions.uses_post_processor
        start_id, end_id = edges = _start_and_end(loaded, named, trusts_additions=trusts_additions)
        stop_ids = np.ravel(generation.get("eos_token_id") or []).astype(int).tolist()
        templates = _templates_of(files, config)
        encode = _text_encoder(loaded, named, edges) if conventions.splits_special_tokens else loaded.encode
    except Exception as error:  # Both libraries raise plain Exceptions.
        raise RequestError(f"Cannot load the tokenizer {name}: {error}") from None
    if end_id is None:
        raise RequestError(
            f"The tokenizer {name} has no end-of-text token.",
            hint=f"Name one as eos_token in a {TOKENIZER_CONFIG} beside it.",
        )
    special = {*loaded.special_ids, start_id, end_id}
    special_tokens = {token: text for text, token in loaded.vocabulary.items() if token in special}
    return Tokenizer(
        encode,
        loaded.encode_with_special,
        loaded.decode,
        defaultdict(str, {token: text for text, token in loaded.vocabulary.items()}).__getitem__,
        vocab_size=max(loaded.vocabulary.values()) + 1,
        start_id=end_id if start_id is None else start_id,
        end_id=end_id,
        leading_ids=loaded.leading_ids,
        special_tokens=special_tokens,
        special_by_name={"eos_token": special_tokens[end_id]}
        | ({} if start_id is None else {"bos_token": special_tokens[start_id]})
        | named,
        added_ids=loaded.added_ids,
        added_beside={
            (token := loaded.vocabulary[entry["content"]]): entry | {"id": token, "special": token in special}
            for entry in loaded.added_beside
        },
        chat_template=templates.get("default"),
        template_name=f"the chat template of {name.partition('@')[0]}",
        tool_template=templates.get("tool_use"),
        stop_ids=(end_id, *stop_ids),
        digest=files.digest,
        revision=(files.commit or files.digest) + (_AMENDED if loaded.is_amended else ""),
        files=files,
        former_ids=(former[1] if former[0] is None else former[0], former[1]),
    )


def _amendments(files: TokenizerFiles, config: dict[str, Any]) -> Amendments:
    """`added_tokens.json` does not say which tokens are special, so that is guessed from their spelling."""
    listed = json.loads(files.beside.get(ADDED_TOKENS, b"{}")).items()
    described = config.get("added_tokens_decoder") or {
        token: {"content": text, "special": bool(_LIKE_A_SPECIAL_TOKEN.fullmatch(text))}
        for text, token in listed
    }
    added = [
        {"id": int(token), "content": entry["content"]}
        | {flag: bool(entry.get(flag)) for flag in TOKEN_FLAGS}
        for token, entry in described.items()
    ]
    prefix = (
        "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    )
    return Amendments(sorted(added, key=lambda entry: entry["id"]), prefix)


def _named_in(config: dict[str, Any]) -> dict[str, str]:
    return {
        key: _spelling(value) for key, value in config.items() if key.endswith("_token") and _spelling(value)
    }


def _start_and_end(
    loaded: LibraryTokenizer, named: dict[str, str], *, trusts_additions: bool
) -> tuple[int | None, int | None]:
    """Prefer the tokens that are named, then those that the tokenizer adds, then a usual end token."""
    vocabulary = loaded.vocabulary
    leading, trailing = (loaded.leading_ids, loaded.trailing_ids) if trusts_additions else ((), ())
    usual = [vocabulary[token] for token in _USUAL_END_TOKENS if token in vocabulary]
    return (
        vocabulary.get(named["bos_token"]) if "bos_token" in named else next(iter(leading), None),
        vocabulary.get(named["eos_token"]) if "eos_token" in named else next(iter([*trailing, *usual]), None),
    )


def _text_encoder(loaded: LibraryTokenizer, named: dict[str, str], edges: tuple[int | None, ...]) -> Encode:
    """Return an encoder that never emits special tokens. Unigram finds them in text despite any option."""
    marked = {*loaded.special_ids}
    special = {
        text: token
        for text, token in loaded.vocabulary.items()
        if token in marked
        or ((token in edges or text in named.values()) and _LIKE_A_SPECIAL_TOKEN.fullmatch(text))
    }
    encoded = zip(special.values(), loaded.encode([*special]), strict=True)
    return loaded.encoder_without(special) if any(token in ids for token, ids in encoded) else loaded.encode


def _spelling(named: Any) -> str:
    text = named.get("content") if isinstance(named, dict) else named
    return text if isinstance(text, str) else ""


def _templates_of(files: TokenizerFiles, config: dict[str, Any]) -> dict[str, str]:
    """Return the chat templates by name. Template files replace all those in the config."""
    names = {"default": CHAT_TEMPLATE, "tool_use": TOOL_TEMPLATE}
    in_files = {name: decode(files.beside[file]) for name, file in names.items() if files.beside.get(file)}
    templates = in_files or config.get("chat_template") or {}
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return templates if isinstance(templates, dict) else {"default": templates}


class ByteCounter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._earlier_text = tokenizer, tokenizer.encode(["a"])[0].tolist()
        self._cached = functools.cache(self._count)

    def of(self, token: int, previous: int) -> int:
        return self._cached(token, previous in self._tokenizer.special_tokens)

    def _count(self, token: int, is_first: bool) -> int:
        """Count the UTF-8 bytes of the token's text. Some tokenizers add a space before a first token."""
        tokenizer = self._tokenizer
        if token in tokenizer.special_tokens or token >= tokenizer.vocab_size:
            return 0
        before = [] if is_first else self._earlier_text
        text = tokenizer.decode([*before, token]).removeprefix(tokenizer.decode(before))
        if "\ufffd" not in text:
            return len(text.encode())
        # The token is part of a character: a byte fallback, or byte-level with a letter for each byte.
        return 1 if (piece := tokenizer.piece_of(token)).startswith("<0x") else len(piece)
