"""How many bytes of text a token stands for, which bits per byte are divided by."""

import functools

from trainer.data.tokenization.tokenizer import Tokenizer


class TextBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._earlier_text = tokenizer, tokenizer.encode(["a"])[0].tolist()
        self._cached = functools.cache(self._count)

    def of(self, token: int, previous: int) -> int:
        return self._cached(token, previous in self._tokenizer.special_tokens)

    def _count(self, token: int, is_first: bool) -> int:
        """Of its text, in UTF-8. Some tokenizers put a space of their own before a text."""
        tokenizer = self._tokenizer
        if token in tokenizer.special_tokens or token >= tokenizer.vocab_size:
            return 0
        before = [] if is_first else self._earlier_text
        text = tokenizer.decode([*before, token]).removeprefix(tokenizer.decode(before))
        if "\ufffd" not in text:
            return len(text.encode())
        # Part of a character: a byte-fallback token, or a byte-level one with a letter for each byte.
        return 1 if (piece := tokenizer.piece_of(token)).startswith("<0x") else len(piece)
