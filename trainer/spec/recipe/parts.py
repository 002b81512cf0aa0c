"""The parts of a recipe that operations and the input need. A command without a recipe builds only these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trainer.spec.recipe.data import Data
from trainer.spec.recipe.evaluation import Eval
from trainer.spec.recipe.hf_config import GenerationConfig
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.places import Place, Places, place_of
from trainer.spec.recipe.section import Name, Section
from trainer.spec.recipe.source import Source
from trainer.spec.recipe.user_code import Options
from trainer.spec.recipe.yaml_file import KeyPath


@dataclass(frozen=True)
class StreamSpec:
    """The settings that decide a stream's batches."""

    task: str
    data: Data
    tokenizer: str
    chat_template: str | None
    chat_template_kwargs: Options
    vocab_size: int | None  # `model.vocab_size`, where None means the tokenizer's size
    row_length: int
    batch_size: int
    lanes: int
    seed: int


class ModelSpec(Section):
    """Trained weights, and the settings that are needed to run them."""

    model: Model
    tokenizer: Name
    chat_template: Name | None
    chat_template_kwargs: Options = {}  # noqa: RUF012
    generation_config: GenerationConfig = {}  # noqa: RUF012
    is_scorer: bool
    requirements: list[str] = []  # the packages that `model.layer` needs  # noqa: RUF012


@dataclass(frozen=True)
class NamedFiles:
    """The settings that may name files on this machine, which must then be sent to the workers."""

    places: Places
    sources: Mapping[KeyPath, Source] = field(default_factory=dict)
    models: Mapping[KeyPath, Model] = field(default_factory=dict)
    tokenizer: str = "bytes"
    chat_template: str | None = None
    functions: Mapping[KeyPath, str] = field(default_factory=dict)  # each `file.py:name` except transforms
    requirements: Sequence[str] = ()  # the packages that the user's code needs
    eval: Eval | None = None

    def place_of(self, *path: str | int) -> Place:
        return place_of(self.places, path)
