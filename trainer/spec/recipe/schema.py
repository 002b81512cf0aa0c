"""The recipe's schema. `docs/recipe-reference.md` is generated from the descriptions here."""

from typing import Any, Self

from pydantic import StrictBool, field_validator, model_validator

from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.recipe.data import Data
from trainer.spec.recipe.evaluation import Eval
from trainer.spec.recipe.generation_config import GenerationConfig
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.recipe.parts import StreamSpec
from trainer.spec.recipe.requirements import Requirements
from trainer.spec.recipe.section import Count, InvalidValue, Name, Positive, Section
from trainer.spec.recipe.step import StepSpec
from trainer.spec.recipe.user_code import Options
from trainer.spec.recipe.yaml_file import KeyPath
from trainer.spec.storage.pins import Pin, split_checkpoint


class Checkpoint(Section):
    dir: Name | None = None
    """A bucket or a folder that all workers share; a run writes to `DIR/RUN`. Null: the pod's storage."""
    every: Count | None = 1000
    """Steps between saves. The last step, a stop and SIGTERM always save."""
    every_minutes: Positive | None = None
    """Also save once this long has passed since the last save."""
    keep: Count = 3
    """How many of the newest checkpoints stay. An old one goes only once a new one is complete."""
    keep_every: Count | None = None
    """Milestones: steps that are a multiple of this are saved, and stay for good."""
    allow_soft_delete: bool = False
    """Launch even if the bucket's [soft delete](first-pod.md#set-up-the-project) would bill many old ones."""
    branch_from: Name | None = None
    """A checkpoint, `DIR/RUN/STEP`, to go on from as [`podctl branch`](experiments.md#branches) does."""

    def is_due_at(self, step: int) -> bool:
        return any(every and step % every == 0 for every in (self.every, self.keep_every))


class WeightsAndBiases(Section):
    project: Name
    """Its key comes from `$WANDB_API_KEY`."""
    entity: Name | None = None
    """A team. Null: the key's default."""


class Tracking(Section):
    tensorboard: bool = True
    """Write TensorBoard's files to `DIR/RUN/tensorboard`."""
    wandb: WeightsAndBiases | None = None
    """Send the metrics to Weights & Biases."""


class Recipe(StepSpec):
    accelerator: str | None = None
    """What the recipe is sized for, such as `v3-128`. Launch says so if no section suits the pod."""
    tokenizer: Name = "bytes"
    """`bytes`, a Hub id, a `tokenizer.json`, a SentencePiece `.model` or a folder. `model.from` has one."""
    chat_template: Name | None = None
    """A Jinja file, or `plain`, in place of [the tokenizer's own](chats.md#templates)."""
    chat_template_kwargs: Options = {}  # noqa: RUF012 (pydantic copies it)
    """Variables for the template, such as `enable_thinking: false`. A record's own take their place."""
    generation_config: GenerationConfig = {}  # noqa: RUF012 (pydantic copies it)
    """[End tokens and sampling defaults](weights.md#end-tokens), on top of those of `model.from`."""
    data: Data
    """The input."""
    checkpoint: Checkpoint = Checkpoint()
    """Where and how often to save."""
    eval: Eval | None = None
    """[Benchmark scores](evaluation.md#during-training) during training. They change no loss."""
    tracking: Tracking = Tracking()
    """Where else the metrics go, when podctl runs the trainer."""
    export: StrictBool | Name = False
    """[Export](weights.md) the last step to this new folder, or with `true` to `DIR/RUN/export`."""
    requirements: Requirements = []  # noqa: RUF012 (pydantic copies it)
    """[Packages](own-code.md#packages) that your own code needs: a list, or a `.txt` file of them."""

    @field_validator("accelerator")
    @classmethod
    def _check_accelerator(cls, name: str | None) -> str | None:
        try:
            return name and parse_accelerator(name).name
        except RequestError as error:
            raise InvalidValue("", error.message.rstrip("."), error.hint) from None

    @field_validator("export", mode="before")
    @classmethod
    def _check_export(cls, given: Any) -> Any:
        if not (given is None or isinstance(given, bool) or (isinstance(given, str) and given)):
            raise ValueError("should be a folder, true or false")
        return given or False

    @model_validator(mode="after")
    def _check_eval(self) -> Self:
        if self.eval and not self.traits.generates:
            raise InvalidValue("eval", "a reward model gives no tokens to score", "Use --set eval=null")
        return self

    @model_validator(mode="after")
    def _check_can_export(self) -> Self:
        if self.export and self.model.layer:
            raise InvalidValue("export", "transformers cannot run your model.layer", "Use --set export=false")
        return self

    @property
    def functions(self) -> dict[KeyPath, str]:
        """Each `file.py:name` but the sources' transforms, by its key."""
        return self.own_code | (
            {("rl", "reward_function"): self.reward_function} if self.reward_function else {}
        )

    @property
    def stream(self) -> StreamSpec:
        return StreamSpec(
            task=self.task,
            data=self.data,
            tokenizer=self.tokenizer,
            chat_template=self.chat_template,
            chat_template_kwargs=self.chat_template_kwargs,
            vocab_size=self.model.vocab_size,
            row_length=self.input_length,
            batch_size=self.train.batch_size,
            lanes=self.lanes,
            seed=self.train.seed,
        )

    def pins(self, run: str) -> list[Pin]:
        """The checkpoints that a run of this name needs, until it has one of its own."""
        origins = (model.origin or "" for model in (self.model, self.reward_model) if model)
        of_runs = [origin.removeprefix(RUN_PREFIX) for origin in origins if origin.startswith(RUN_PREFIX)]
        parent = self.checkpoint.branch_from
        return [Pin(*split_checkpoint(path), run) for path in ([parent] if parent else of_runs)]

    def to_short_settings(self) -> dict[str, Any]:
        """For people: the same recipe, without what no run of its task reads and its sources' defaults."""
        settings, data = self.to_settings(), self.data
        for key in ("dpo", "rl"):
            if getattr(self, key) == Recipe.model_fields[key].default and self.task in ("pretrain", "sft"):
                del settings[key]
        for section, stored in ((data, settings["data"]), (data.held_out, settings["data"]["held_out"])):
            if section and section.sources:
                stored["sources"] = [each.model_dump(exclude_defaults=True) for each in section.sources]
        return settings

    def to_settings(self) -> dict[str, Any]:
        """Every key with its value, so that a stored recipe never depends on a later default."""
        settings = self.model_dump(mode="json")
        settings["data"] |= {"lanes": self.lanes, "max_segments": self.data.segment_limit}
        return settings
