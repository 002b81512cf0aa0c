"""Add up the scans of each source. The result is the JSON of `data check`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trainer.data.check.epochs import count_epochs
from trainer.data.check.scan import Hashes, Scan, Task
from trainer.data.stream.corpus import Corpus
from trainer.data.stream.pipeline import TRAINING
from trainer.spec.recipe.schema import Recipe

_MAX_BAD_RECORDS = 100

Scans = list[tuple[Task, Scan]]


def build_report(recipe: Recipe, corpora: Mapping[str, Corpus], scans: Mapping[str, Scans]) -> dict[str, Any]:
    training = [key for key in corpora if key.startswith(TRAINING)]
    totals = {key: _totals(scans[key]) for key in corpora}
    sizes, segments = ([totals[key][name] for key in training] for name in ("room", "segments"))
    epochs, last_step = count_epochs(recipe, sizes, segments)
    trained_on = [key for key in training if corpora[key].source.weight != 0]
    held_out = [key for key in corpora if key not in training]
    identities = {key: _joined(part for _, scan in scans[key] for part in scan.identities) for key in corpora}
    sources = [
        _describe(key, corpus, scans[key], totals[key])
        | {
            "overlap": _count_shared(
                identities[key],
                [identities[other] for other in (held_out if key in training else trained_on)],
            ),
            "epochs": float(f"{epochs[training.index(key)]:.4g}") if key in training else None,
        }
        for key, corpus in corpora.items()
    ]
    problems = [problem for key, corpus in corpora.items() if (problem := _problem(key, corpus, scans[key]))]
    return {"sources": sources, "steps": recipe.train.steps, "last_step": last_step, "problems": problems}


def _files_without_records(corpus: Corpus, scans: Scans) -> list[str]:
    with_records = {
        task.piece.file.path for task, scan in scans if scan.tally["read"] or scan.tally["skipped"]
    }
    return [file.path for file in corpus.files if file.path not in with_records]


def _totals(scans: Scans) -> Counter[str]:
    """Of the whole source: each sample is scaled to its piece."""
    totals: Counter[Any] = Counter()
    for _, scan in scans:
        totals.update({name: count / scan.part_read for name, count in scan.tally.items()})
    return Counter({name: round(count) for name, count in totals.items()})


def _read(scans: Scans) -> Counter[str]:
    return sum((scan.tally for _, scan in scans), Counter())


def _is_whole(scans: Scans) -> bool:
    return all(scan.part_read == 1 for _, scan in scans)


def _describe(key: str, corpus: Corpus, scans: Scans, totals: Counter[str]) -> dict[str, Any]:
    read, lengths = _read(scans), sum((scan.lengths for _, scan in scans), Counter[int]())
    contents = np.sort(_joined(part for _, scan in scans for part in scan.contents))
    return {
        "key": key,
        "label": corpus.source.name or corpus.source.label,
        "files": len(corpus.files),
        "bytes": sum(file.size for file in corpus.files),
        "is_whole": _is_whole(scans),
        "records": totals["read"],
        "documents": totals["documents"],
        "tokens": totals["tokens"],
        "held_out_documents": totals["held_out"],
        "read": {"records": read["read"], "documents": read["documents"], "tokens": read["tokens"]},
        "lengths": [
            {"from": (1 << bits) >> 1, "to": (1 << bits) - 1, "documents": lengths[bits]}
            for bits in range(min(lengths, default=1), max(lengths, default=0) + 1)
        ],
        "longest": max((scan.longest for _, scan in scans), default=0),
        "duplicates": int(np.count_nonzero(contents[1:] == contents[:-1])),
        "bad_records": read["skipped"],
        "bad": [bad for _, scan in scans for bad in scan.bad][:_MAX_BAD_RECORDS],
        "files_without_records": _files_without_records(corpus, scans),
    }


def _problem(key: str, corpus: Corpus, scans: Scans) -> str | None:
    """What would end a run."""
    read, source = _read(scans), corpus.source
    if source.weight == 0:
        return None
    if any(scan.is_refused for _, scan in scans):
        return f"{key} has a file that a run would refuse."
    if read["skipped"] and source.on_error == "fail":
        return f"{key} has records that a run would end at. Follow their hints, or set its on_error to skip."
    if not read["documents"] and _is_whole(scans):
        return corpus.nothing_kept(key, read).message
    return None


def _joined(parts: Iterable[Hashes]) -> Hashes:
    return np.concatenate([np.empty(0, np.uint64), *parts])


def _count_shared(own: Hashes, others: list[Hashes]) -> int:
    return int(np.count_nonzero(np.isin(own, _joined(others))))
