"""Read a run's held-out text, and compute its loss overall and for each source."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from trainer.data.stream.batch import HostBatch
from trainer.data.stream.held_out import LaneRows, TextTotals, batches_from, held_out_rows, text_totals
from trainer.data.stream.pipeline import Pipeline
from trainer.data.tokenization.tokenizer import ByteCounter
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import RequestError
from trainer.spec.recipe.source import source_names
from trainer.spec.tasks import TASKS
from trainer.tasks.objective import means


class HeldOutSource(NamedTuple):
    name: str
    batches: list[HostBatch]
    size: int | None  # in bytes; None unless the loss is a mean over tokens
    fingerprint: str


class HeldOutScores(NamedTuple):
    loss: float
    tokens: int
    task_metrics: dict[str, float]
    sources: dict[str, dict[str, Any]]


def read_held_out(
    pipeline: Pipeline, lanes: Sequence[int], cluster: Cluster, note: Callable[[str], None]
) -> list[HeldOutSource]:
    if not pipeline.spec.data.held_out:
        return []
    sources = list(_by_source(pipeline, held_out_rows(pipeline, lanes), cluster))
    if not any(source.batches for source in sources):
        raise RequestError(
            "data.held_out holds no text.", hint="Raise its fraction, or pass --set data.held_out=null"
        )
    for source in sources:
        if not source.batches:
            note(f"The held-out text has nothing of {source.name}, which so gets no loss.")
    return [source for source in sources if source.batches]


def _by_source(pipeline: Pipeline, rows: list[LaneRows], cluster: Cluster) -> Iterator[HeldOutSource]:
    encoding, text_bytes = pipeline.make_encoding(), ByteCounter(pipeline.tokenizer)
    for name, rows_by_lane in zip(source_names(pipeline.spec.data.scored_sources), rows, strict=True):
        local_facts = {
            str(lane): (len(rows), *text_totals(encoding.batch_fields(rows), text_bytes))
            for lane, rows in rows_by_lane.items()
            if rows
        }
        # Merge by lane, since several hosts may read the same one.
        lanes = {lane: facts for host in cluster.gather(local_facts) for lane, facts in host.items()}.values()
        facts = TextTotals(*(sum(lane[column] for lane in lanes) for column in (1, 2)))
        yield HeldOutSource(
            name,
            batches_from(pipeline, rows_by_lane, max((lane[0] for lane in lanes), default=0)),
            facts.size if TASKS[pipeline.spec.task].has_token_loss else None,
            f"{facts.fingerprint % 2**64:016x}",
        )


def score_held_out(sources: list[HeldOutSource], evaluate: Callable[[HostBatch], Any]) -> HeldOutScores:
    """`evaluate` gives a batch's summed loss, its count, its tokens and its summed metrics."""
    sums, by_name = [], {}
    for source in sources:
        sums.append(_tree_sum([evaluate(batch) for batch in source.batches]))
        total, count, tokens, _ = sums[-1]
        by_name[source.name] = {
            "loss": float(total / max(count, 1)),
            "bits_per_byte": float(total / math.log(2) / source.size) if source.size else None,
            "tokens": int(tokens),
            "fingerprint": source.fingerprint,
        }
    total, count, tokens, task_metrics = _tree_sum(sums)
    return HeldOutScores(float(total / count), int(tokens), means(task_metrics), by_name)


def _tree_sum(sums: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.sum(leaves, axis=0, dtype=np.float64), *sums)
