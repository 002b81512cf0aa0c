"""The `data` section of a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from trainer.spec.recipe.section import (
    Count,
    InvalidValue,
    Number,
    OnlyIf,
    Section,
    Whole,
    only_for,
)
from trainer.spec.recipe.source import Source, Sources, weight_changes
from trainer.spec.recipe.yaml_file import KeyPath

FEWEST_DEFAULT_SEGMENTS, _TOKENS_PER_DEFAULT_SEGMENT = 32, 64


def _takes_default_epochs(data: "Data", _: Any) -> bool:
    return any(not source.epochs and source.when_exhausted != "repeat" for source in data.sources)


_DEFAULT_EPOCHS = OnlyIf("some source has no `epochs` and does not repeat", _takes_default_epochs)
_SHUFFLED = OnlyIf("`data.shuffle` is true", lambda data, _: data.shuffle)
_BY_BATCHES = OnlyIf("`data.held_out.tokens` is null", lambda held_out, _: held_out.tokens is None)


class HeldOut(Section):
    sources: Sources | None = None
    """Separate sources to score, with the keys of `data.sources`. Give either this or `fraction`."""
    fraction: Annotated[Number, Field(gt=0, lt=1)] | None = None
    """The share of each training source's documents to hold out."""
    every: Count = 1000
    """Steps between evaluations. The last step is always evaluated."""
    batches: Annotated[Count, _BY_BATCHES] = 8
    """The most batches that an evaluation reads. They are the same ones each time."""
    tokens: Count | None = None
    """Score the first this many tokens of each source, in place of `batches`."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if (self.sources is None) == (self.fraction is None):
            raise InvalidValue("", "needs exactly one of sources and fraction", "Set the other to null.")
        return self


def default_max_segments(sequence_length: int) -> int:
    return max(sequence_length // _TOKENS_PER_DEFAULT_SEGMENT, FEWEST_DEFAULT_SEGMENTS)


class Rows(Section):
    """The keys of `data` that give a batch its shape."""

    sequence_length: Count = 2048
    """The number of tokens in a packed row, which is also the longest example.

    Several documents or examples share a row. Attention, positions and the loss never cross from one to
    another. What happens to a longer one depends on `task`:

    - `pretrain` cuts the document into pieces of a row's length, or follows `data.long_documents`.
    - `sft` cuts off the example's end.
    - `dpo` and `reward` cut the start of the prompt, down to half of this length, and then the ends of the
      answers. Both answers keep the same prompt. Their rows are twice this long, to hold both sides.
    - `ppo` and `grpo` put one prompt in a row, and drop it if it leaves no room for `rl.max_new_tokens`.

    An example with no room for any of its answer is dropped, as is a pair of equal answers.
    `podctl data preview`, the log and `podctl status` count these.
    """
    max_segments: Count | None = None
    """The most documents, examples or pairs in one row. Null allows one for each 64 tokens, and at least 32.
    A run tells you if this limit causes much padding.
    """
    lanes: Count | None = None
    """The number of independent streams that fill a batch. It must divide `train.batch_size`. Null takes the
    largest divisor up to 64.

    Each lane has its own share of every source, shuffles and packs it, and fills fixed rows of each batch. A
    host reads only the lanes whose rows it holds. This is why batches are the same on any pod, and why a run
    resumes exactly on a pod of another size. With fewer lanes than hosts, several hosts read the same lane.
    """

    @property
    def segment_limit(self) -> int:
        return self.max_segments or default_max_segments(self.sequence_length)


class Data(Rows):
    sources: Sources
    """The data sets to read and mix.

    A record goes through `transform`, `where`, `keep_probability` and the held-out split, in that order. It
    is then shuffled, tokenized, mixed and packed.
    """
    long_documents: Annotated[Literal["split", "trim"], only_for("pretrain")] = "split"
    """Whether a document that is longer than a row continues in other rows, or loses its end."""
    epochs: Annotated[Count | None, _DEFAULT_EPOCHS] = None
    """Passes over the data, after which the run ends even before `train.steps`. Null repeats it for ever."""
    shuffle: bool = True
    """Shuffle files and documents anew in each epoch. False keeps each lane's order, as far as packing
    allows.
    """
    shuffle_window: Annotated[Count, _SHUFFLED] = 1024
    """How many documents of a source a lane shuffles together. A window also ends at 8 Mi characters."""
    held_out: HeldOut | None = None
    """Validation data, on which the run reports `held_out_loss`.

    `fraction` picks documents by a hash of their text, so exact copies fall on the same side. All sources
    then contribute equally, whatever their weights, so runs with different mixes are scored on the same text.
    With `tokens`, so are runs with different batch sizes. The text is read once, before step 1. A small
    fraction of a large corpus means reading much of that corpus, so use `sources` there.

    A held-out source's files are left out of training, even if a training source matches them. A held-out
    source that is a copy of the training data is refused. Single documents that both sides share are still
    trained on, and `podctl data check` counts them.

    Each source also gets `held_out/NAME/loss` and, in `pretrain` and `sft`, `held_out/NAME/bits_per_byte`.
    """
    workers: Annotated[Whole, Field(ge=0, le=256)] | None = None
    """Processes that prepare batches on each host, or 0 for a thread. Null means 1, or 0 when training on
    CPUs. Raise it if the metric `input_wait_seconds` is a large part of a step.
    """

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        for step in weight_changes(self.sources):
            if not any(source.weight_at(step) for source in self.sources):
                raise InvalidValue(
                    "sources", f"every weight is 0 at step {step}", "Give one source a weight."
                )
        return self

    @property
    def sources_by_key(self) -> dict[KeyPath, Source]:
        """All sources, including the held-out ones."""
        held_out = (self.held_out.sources or []) if self.held_out else []
        return {
            **{("data", "sources", index): source for index, source in enumerate(self.sources)},
            **{("data", "held_out", "sources", index): source for index, source in enumerate(held_out)},
        }

    @property
    def scored_sources(self) -> list[Source]:
        """The sources that the held-out text comes from."""
        return (self.held_out.sources or self.sources) if self.held_out else []

    @property
    def uses_builtin(self) -> bool:
        return any(source.builtin for source in self.sources_by_key.values())
