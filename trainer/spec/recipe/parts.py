"""What the tools and the input need of a recipe. A command that has no recipe makes just these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trainer.spec.recipe.data import Data
from trainer.spec.recipe.evaluation import Eval
from trainer.spec.recipe.generation_config import GenerationConfig
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.places import Place, Places, place_of
from trainer.spec.recipe.section import Name, Section
from trainer.spec.recipe.source import Source
from trainer.spec.recipe.user_code import Options
from trainer.spec.recipe.yaml_file import KeyPath


@dataclass(frozen=True)
class StreamSpec:
    """All that decides a stream's batches."""

    task: str
    data: Data
    tokenizer: str
    chat_template: str | None
    chat_template_kwargs: Options
    vocab_size: int | None  # the model's, if that is not the tokenizer's
    row_length: int
    batch_size: int
    lanes: int
    seed: int


class ModelSpec(Section):
    """Trained weights, with what it takes to run them."""

    model: Model
    tokenizer: Name
    chat_template: Name | None
    chat_template_kwargs: Options = {}  # noqa: RUF012
    generation_config: GenerationConfig = {}  # noqa: RUF012
    is_scorer: bool
    requirements: list[str] = []  # of `model.layer`  # noqa: RUF012


@dataclass(frozen=True)
class NamedFiles:
    """All that may name files of this machine, which must then be sent to the workers."""

    places: Places
    sources: Mapping[KeyPath, Source] = field(default_factory=dict)
    models: Mapping[KeyPath, Model] = field(default_factory=dict)
    tokenizer: str = "bytes"
    chat_template: str | None = None
    functions: Mapping[KeyPath, str] = field(default_factory=dict)  # each `file.py:name`, but for transforms
    requirements: Sequence[str] = ()  # of that code
    eval: Eval | None = None

    def place_of(self, *path: str | int) -> Place:
        return place_of(self.places, path)
