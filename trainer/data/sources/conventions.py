"""The choices by which a run reads and tokenizes its data, and the migration of a layout 2 run to them.

A layout is the set of rules that gives a saved position its meaning. The first release wrote layout 2. Where
it made another valid choice than today's, a model depends on that choice, so the migration records it as a
setting. Where it misread a file, the run goes on with today's reader. See `docs/formats.md`.
"""

from dataclasses import dataclass
from typing import Any

LAYOUT = 3
READABLE_LAYOUTS = (2, LAYOUT)


@dataclass(frozen=True)
class Conventions:
    """A new run has the defaults. Every checkpoint stores its run's values."""

    # Whether `special_tokens_map.json` and the added tokens that are listed beside a tokenizer count.
    reads_token_lists: bool = True
    # Whether the tokens that a `tokenizer.json` puts around a text may be the start and the end token.
    uses_post_processor: bool = True
    # Whether a special token's spelling in a document is plain text even if the vocabulary has that piece.
    splits_special_tokens: bool = True
    # Whether folders such as `lang=no` become fields of each record.
    has_partition_columns: bool = True
    # This is the `quoting` of a source that names none. With None, an ambiguous row is refused.
    default_quoting: str | None = None
    # Whether `held_out.fraction` draws equally from all sources, and not by their training weights.
    mixes_held_out_evenly: bool = True
    # Whether the default of `data.max_segments` grows with the row. If not, it is 32.
    scales_max_segments: bool = True


DEFAULT_CONVENTIONS = Conventions()
LAYOUT_2_CONVENTIONS = Conventions(
    reads_token_lists=False,
    uses_post_processor=False,
    splits_special_tokens=False,
    has_partition_columns=False,
    default_quoting="minimal",
    mixes_held_out_evenly=False,
    scales_max_segments=False,
)
MIGRATION_NOTICE = (
    "An earlier podctl began reading this data, and today's readers go on from its place. Ordinary files "
    "give the same documents as before. A file that it misread is now read correctly, so some of that file's "
    "records may be skipped or repeated in the current pass. docs/formats.md lists those kinds of file."
)


def migrate(position: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return the fields of a checkpoint's `data` item in today's layout, and any notice for the user."""
    if position["layout"] == LAYOUT:
        return position | {"conventions": Conventions(**position.get("conventions", {}))}, None
    return position | {"layout": LAYOUT, "conventions": LAYOUT_2_CONVENTIONS}, MIGRATION_NOTICE
