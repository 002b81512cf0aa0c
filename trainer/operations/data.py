"""What `data preview` and `data check` start with, and the rest of `data check`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainer.data.check.report import check_sources
from trainer.data.sources.catalog import build_catalog
from trainer.data.sources.python_docs import python_docs
from trainer.data.sources.storage import Storage
from trainer.data.stream.checks import mix_notes, survey_records
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.unseen import check_unseen
from trainer.data.tokenization.tokenizer import load_tokenizer
from trainer.spec.errors import RequestError
from trainer.spec.recipe.schema import Recipe
from trainer.tasks.registry import pipeline_for
from trainer.weights.vocabulary import expected_rows


def open_pipeline(recipe: Recipe, staged_root: str | None) -> tuple[Pipeline, list[str]]:
    """With notes on its files."""
    storage = Storage(staged_root, python_docs().encode() if recipe.data.uses_builtin else b"")
    notes: list[str] = []
    tokenizer = load_tokenizer(
        recipe.tokenizer, storage, None, recipe.chat_template, recipe.chat_template_kwargs
    )
    catalog = build_catalog(recipe.stream, storage, note=notes.append)
    stream = replace(recipe.stream, vocab_size=expected_rows(recipe, tokenizer))
    return pipeline_for(stream, catalog, tokenizer, storage), notes


def check(
    recipe: Recipe, staged_root: str | None, reads_all: bool, jobs: int | None
) -> Iterator[dict[str, Any]]:
    """Messages: `progress`, and a `summary`."""
    pipeline, notes = open_pipeline(recipe, staged_root)
    training, refusals = pipeline.training_corpora(), {}
    for key, corpus in (training | pipeline.held_out_corpora()).items():
        try:
            notes += survey_records(key, corpus, pipeline.tokenizer, pipeline.make_encoding())
        except RequestError as error:  # The other sources are still worth a report.
            refusals[key] = error.with_hint
    try:
        check_unseen(pipeline.held_out_corpora(), training)
    except RequestError as error:
        refusals["data.held_out"] = error.with_hint
    notes += mix_notes(pipeline, training)
    for message in check_sources(recipe, pipeline, jobs, reads_all=reads_all):
        if report := message.get("summary"):
            report |= {"notes": notes, "problems": [*refusals.values(), *report["problems"]]}
        yield message
