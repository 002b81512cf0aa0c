"""`podctl eval MODEL --json` prints one object: benchmark scores, a source's perplexity, or both.

For a sweep or a recipe's stages it prints one line for each run. A figure that is not finite is null.

- `run`: The run's name, if you named a sweep or a recipe's stages.
- `results`: lm-evaluation-harness's own results for each of `--tasks`, with keys such as `acc,none`.
- `n-shot`: The number of solved examples before each question, by task.
- `versions`: The version of each task.
- `settings`: The options with which the tasks were scored.
"""

from typing import TypedDict


class TaskSettings(TypedDict):
    """The object `settings` has these fields."""

    limit: int | None
    """The maximum number of documents scored in each task. Null means all of them."""
    chat: bool
    """Whether the questions went through the chat template."""
    length: int
    """The context length, in tokens."""
    dtype: str
    """The type of the activations and matrix products."""


class SourceResults(TypedDict):
    """A `SOURCE` adds these fields to the top-level object."""

    perplexity: float
    """The exponential of `loss`."""
    loss: float
    """The mean cross-entropy of the scored tokens, in nats."""
    bits_per_byte: float | None
    """The total loss in bits over the UTF-8 bytes of the scored text, or null if it has no bytes. A
    document's end token counts in the loss but has no bytes, so the harness's rolling tasks come out a
    little lower."""
    tokens: int
    """The number of tokens scored. With `--chat`, only the answers are scored."""
    is_whole: bool
    """Whether the source was read to its end, and not cut short by `--rows`."""
    length: int
    """Tokens in a row. A longer document is cut, and each piece starts without context."""
    start_token: str | None
    """The token put before each document, which is not scored. Null with `--chat`."""
    end_token: str | None
    """The token put after each document, which is scored. Null with `--chat`."""
