"""Cut the sources into tasks, and scan them on several processes."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import as_completed
from typing import Any

from trainer.data.check.report import Scans, build_report
from trainer.data.check.scan import Scan, Task, scan
from trainer.data.processes import process_pool
from trainer.data.stream.corpus import Corpus
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.shares import blocks_of, has_byte_ranges, is_read_from_start
from trainer.spec.recipe.schema import Recipe

_BLOCK_BYTES = 32 << 20
_PLACES_SAMPLED = 4  # in a large file of lines, which may be sorted
# A source's sample is shared among its files, within these bounds for each.
_SAMPLE_CHARACTERS, _FEWEST_CHARACTERS, _MOST_CHARACTERS = 64 << 20, 128 << 10, 2 << 20
_CHARACTERS_PER_RECORD = 200  # at which the limits on records and on characters meet


def check_sources(
    recipe: Recipe, pipeline: Pipeline, jobs: int | None, *, reads_all: bool
) -> Iterator[dict[str, Any]]:
    """Messages: `progress`, and a `summary`."""
    corpora = _corpora(pipeline)
    plan = _all_of if reads_all else _sample_of
    tasks = [task for key, corpus in corpora.items() for task in plan(key, corpus)]
    progress = {"bytes": 0, "total_bytes": sum(task.piece.size for task in tasks), "documents": 0}
    with process_pool(jobs, len(tasks), functools.partial(_become_worker, pipeline.portable())) as pool:
        running = {pool.submit(_scan, task): task for task in tasks}
        yield {"progress": progress}
        for future in as_completed(running):
            progress["bytes"] += running[future].piece.size
            progress["documents"] += future.result().tally["documents"]
            yield {"progress": progress}
    scans: dict[str, Scans] = {key: [] for key in corpora}
    for future, task in running.items():
        scans[task.key].append((task, future.result()))
    yield {"summary": build_report(recipe, corpora, scans)}


def _corpora(pipeline: Pipeline) -> dict[str, Corpus]:
    return pipeline.training_corpora() | pipeline.held_out_corpora()


def _all_of(key: str, corpus: Corpus) -> Iterator[Task]:
    for file in corpus.files:
        size = max(file.size, 1) if is_read_from_start(file) else _BLOCK_BYTES
        yield from (Task(key, piece) for piece in blocks_of(file, size))


def _sample_of(key: str, corpus: Corpus) -> Iterator[Task]:
    budget = min(max(_SAMPLE_CHARACTERS // len(corpus.files), _FEWEST_CHARACTERS), _MOST_CHARACTERS)
    for file in filter(lambda file: file.size, corpus.files):
        places = _PLACES_SAMPLED if has_byte_ranges(file) and file.size > _PLACES_SAMPLED * budget else 1
        for piece in blocks_of(file, -(-file.size // places)):
            yield Task(key, piece, budget // places // _CHARACTERS_PER_RECORD, budget // places)


_worker: dict[str, Any] = {}


def _become_worker(reopen: Callable[[], Pipeline]) -> None:
    _worker["pipeline"] = reopen()
    _worker["corpora"] = _corpora(_worker["pipeline"])


def _scan(task: Task) -> Scan:
    return scan(_worker["pipeline"], _worker["corpora"][task.key], task)
