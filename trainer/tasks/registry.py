"""Look up a task's encoding and objective by its name."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainer.data.sources.catalog import Catalog
from trainer.data.sources.conventions import DEFAULT_CONVENTIONS, Conventions
from trainer.data.sources.storage import Storage
from trainer.data.stream.encoding import Encoding
from trainer.data.stream.pipeline import Pipeline
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.recipe.parts import StreamSpec
from trainer.spec.recipe.step import StepSpec
from trainer.spec.tasks import TASKS

if TYPE_CHECKING:
    from trainer.tasks.objective import Objective, Term


def encoding_of(task: str) -> type[Encoding]:
    return importlib.import_module(f"trainer.tasks.encodings.{TASKS[task].encoding}").ENCODING


def objective_of(spec: StepSpec, terms: "Sequence[Term]" = ()) -> "Objective":
    return importlib.import_module(f"trainer.tasks.{spec.task}").OBJECTIVE(spec, terms)


def pipeline_for(
    spec: StreamSpec,
    catalog: Catalog,
    tokenizer: Tokenizer,
    storage: Storage,
    conventions: Conventions = DEFAULT_CONVENTIONS,
) -> Pipeline:
    return Pipeline(spec, catalog, tokenizer, storage, encoding_of(spec.task), conventions)
