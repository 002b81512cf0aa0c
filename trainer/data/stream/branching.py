"""Carry a data position over to a new mix, so that a source in both mixes repeats and skips nothing.

A lane packs a block of rows ahead, and reorders them. So the parent's block is packed once more, and each
source starts where that block did, with a mask of the segments that were already trained on.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trainer.data.sources.catalog import Catalog, build_catalog, first_change, list_again
from trainer.data.sources.data_file import DataFile
from trainer.data.sources.storage import Storage
from trainer.data.stream.batch import START, Positions, SourcePosition
from trainer.data.stream.corpus import Corpus
from trainer.data.stream.lane import open_lanes
from trainer.data.stream.pipeline import HELD_OUT, TRAINING, Pipeline
from trainer.data.stream.unseen import check_unseen
from trainer.spec.errors import RequestError
from trainer.spec.recipe.data import Data
from trainer.spec.recipe.parts import StreamSpec
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.source import Source, weight_changes
from trainer.spec.sources.files import is_url

# Any other key changes which documents a source gives, and so makes it another source.
_MIX_KEYS = {"name", "weight", "epochs", "when_exhausted", "on_error"}

SourcePositions = dict[int, list[SourcePosition]]  # by lane


def branch_catalog(
    spec: StreamSpec, storage: Storage, parent: Data, saved: Catalog, note: Callable[[str], object]
) -> Catalog:
    """A source that the parent has too keeps its pinned files, unless they are on a disk and have changed."""

    def has_changed(source: Source, pinned: list[dict[str, Any]]) -> bool:
        is_on_disk = source.files and not is_url(source.files)
        return bool(is_on_disk and first_change(pinned, list_again(source, storage, pinned)))

    known = {
        dotted(path): saved[dotted(old)]
        for path, source in spec.data.sources_by_key.items()
        for old, inherited in parent.sources_by_key.items()
        if _identity(inherited) == _identity(source) and not has_changed(source, saved[dotted(old)])
    }
    return build_catalog(spec, storage, known, note)


class MixChange:
    def __init__(self, parent: Pipeline, branch: Pipeline) -> None:
        self._parent, self._branch = parent, branch
        old, new = (list(pipeline.training_corpora().values()) for pipeline in (parent, branch))
        unmatched = dict(enumerate(old))
        self._origins: list[int | None] = []  # for each of the branch's sources, its index in the parent
        for corpus in new:
            origin = next((index for index in unmatched if _is_same(unmatched[index], corpus)), None)
            self._origins.append(origin)
            if origin is not None:
                del unmatched[origin]
        self._has_new_split = parent.held_out_fraction != branch.held_out_fraction
        self._edited = _edited_files(parent.catalog, branch.catalog)

    @property
    def is_same_mix(self) -> bool:
        old, new = (_mix_of(pipeline.spec.data) for pipeline in (self._parent, self._branch))
        is_in_order = self._origins == list(range(len(old)))
        return old == new and is_in_order and not any(map(self._documents_changed, range(len(old))))

    @property
    def shuffle_keys(self) -> list[str]:
        count = len(self._parent.spec.data.sources)
        old = list(self._parent.shuffle_keys) or [f"{TRAINING}.{index}" for index in range(count)]
        unused = (key for index in itertools.count() if (key := f"{TRAINING}.{index}") not in old)
        return [next(unused) if origin is None else old[origin] for origin in self._origins]

    def notes(self) -> Iterator[str]:
        for index, source in enumerate(self._branch.spec.data.sources):
            if (origin := self._origins[index]) is None:
                yield f"{TRAINING}.{index} ({source.label}) is new or changed, and starts at its beginning."
            elif edits := self._edits_to_documents(origin):
                yield f"{min(edits)} was edited, so {TRAINING}.{index} repeats its latest shuffle window."
        if self._has_new_split:
            yield (
                "data.held_out.fraction has changed, so each data stream (data.lanes) repeats its latest "
                "shuffle window."
            )

    def check_held_out(self) -> None:
        known = self._parent.held_out_corpora().values()
        added = {
            key: corpus
            for key, corpus in self._branch.held_out_corpora().items()
            if not any(_is_same(corpus, old) for old in known)
        }
        trained = {
            f"the parent's {key}": corpus
            for key, corpus in self._parent.training_corpora().items()
            if key not in self._edited  # Its earlier text is no longer here.
        }
        check_unseen(added, trained, hint="Hold out text that the parent has not read.")

    def replay(self, lanes: Sequence[int], saved: Positions) -> SourcePositions:
        """Repack the parent's current blocks. That reads all its sources, even any that the branch drops."""
        if all(origin is None for origin in self._origins):  # The branch keeps none of the parent's sources.
            return {}
        if edits := [path for key, path in self._edited.items() if not key.startswith(HELD_OUT)]:
            raise RequestError(f"{min(edits)} was edited.")
        sources = self._parent.sharded(self._parent.training_corpora(), is_held_out=False)
        return {number: lane.source_positions() for number, lane in open_lanes(sources, lanes, saved).items()}

    def positions(
        self, lanes: Sequence[int], saved: Positions, replayed: SourcePositions | None
    ) -> Positions:
        """Return the branch's positions. Without `replayed`, each lane restarts its current block."""
        moved: Positions = {}
        for lane in lanes:
            step, block = saved[str(lane)]["step"], saved[str(lane)]["block"]
            old = replayed[lane] if replayed else block["mix"]["sources"]
            changes = weight_changes(self._branch.spec.data.sources)
            since = max(change for change in changes if change <= step + 1)
            sources = [self._carried(old, origin) for origin in self._origins]
            moved[str(lane)] = {
                "step": step,
                "block": {
                    "number": block["number"],
                    "limit": 0,
                    "mix": {"since": since, "tokens": [0] * len(sources), "sources": sources},
                },
                "rows": 0,
            }
        return moved

    def _carried(self, old: list[SourcePosition], origin: int | None) -> SourcePosition:
        if origin is None:
            return START
        if self._documents_changed(origin):
            return SourcePosition(window=old[origin]["window"], document=0, offset=0)
        return old[origin]

    def _documents_changed(self, origin: int) -> bool:
        return self._has_new_split or bool(self._edits_to_documents(origin))

    def _edits_to_documents(self, origin: int) -> list[str]:
        keys = ("chat_template", f"{TRAINING}.{origin}.transform")
        return [self._edited[key] for key in keys if key in self._edited]


def _edited_files(parent: Catalog, branch: Catalog) -> dict[str, str]:
    """Map each key of the parent's catalog to the first of its files that has been edited since."""
    now = {file["path"]: DataFile(**file) for files in branch.values() for file in files}
    return {
        key: file["path"]
        for key, files in parent.items()
        for file in reversed(files)
        if file["path"] in now and not DataFile(**file).is_unchanged(now[file["path"]])
    }


def _identity(source: Source) -> dict[str, Any]:
    return source.model_dump(exclude=_MIX_KEYS)


def _mix_of(data: Data) -> list[tuple[Any, ...]]:
    return [(source.weight, source.epochs or data.epochs, source.when_exhausted) for source in data.sources]


def _is_same(first: Corpus, second: Corpus) -> bool:
    return _identity(first.source) == _identity(second.source) and first.files == second.files
