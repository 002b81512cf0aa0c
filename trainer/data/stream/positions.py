"""Where a lane stands, as a checkpoint stores it. No text is ever stored: a resume reads it again."""

from typing import NotRequired, TypedDict

from trainer.data.formats.reader import Cursor


class WindowStart(TypedDict):
    """Where a source's shuffle window began."""

    epoch: int
    piece: int  # within the lane's share
    cursor: Cursor | None  # within the piece
    tally: dict[str, int]


class SourcePosition(TypedDict):
    window: WindowStart
    document: int  # within the shuffled window
    offset: int  # in tokens, within a document that is longer than a row
    # In a branch, as hexadecimal: bit n is set if its parent has trained on the nth segment from here.
    trained: NotRequired[str]


class MixPosition(TypedDict):
    since: int  # the step from which the present weights hold
    tokens: list[int]  # that each source has given since
    sources: list[SourcePosition]


class BlockStart(TypedDict):
    """Where the block of rows that is being given out began."""

    number: int
    limit: int  # on its rows
    mix: MixPosition


class LanePosition(TypedDict):
    step: int
    block: BlockStart
    rows: int  # of the block, that have been given


# The keys are the lanes' numbers.
Positions = dict[str, LanePosition]
