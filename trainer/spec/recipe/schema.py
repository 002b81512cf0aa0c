"""The recipe's schema. `docs/reference/recipe.md` is generated from the docstrings of its keys.

A docstring's first paragraph goes in the table and in the JSON Schema. The rest goes below the table.
"""

from typing import Any, Self

from pydantic import StrictBool, field_validator, model_validator

from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.recipe.data import Data
from trainer.spec.recipe.evaluation import Eval
from trainer.spec.recipe.hf_config import GenerationConfig
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.recipe.parts import StreamSpec
from trainer.spec.recipe.section import Count, InvalidValue, Name, Positive, Section
from trainer.spec.recipe.step import StepSpec
from trainer.spec.recipe.user_code import Options, Requirements
from trainer.spec.recipe.yaml_file import KeyPath
from trainer.spec.storage.pins import Pin, split_checkpoint


class Checkpoint(Section):
    dir: Name | None = None
    """A bucket, or a folder that all workers share. A run writes to `DIR/RUN`. Null uses the pod's
    storage.
    """
    every: Count | None = 1000
    """Steps between saves. A run also saves at its last step, when it is stopped, and on SIGTERM."""
    every_minutes: Positive | None = None
    """Also save whenever this many minutes have passed since the last save."""
    keep: Count = 3
    """How many of the newest checkpoints to keep.

    An old checkpoint is deleted only once a new one is complete. A resume applies a lower `keep` before its
    first save, which makes room on a full disk. These checkpoints are kept as well:

    - Each milestone of any `keep_every` that the run has had.
    - The last checkpoint whose loss was healthy, until a newer one has proved healthy.
    - A checkpoint that another run starts from, until that run has a healthy one of its own, finishes or is
      removed.

    podctl deletes only files that it wrote, so you may keep an export or other files in the run's folder.
    """
    keep_every: Count | None = None
    """Save at every multiple of this step, and never delete those milestones."""
    allow_soft_delete: bool = False
    """Launch even if the bucket's soft delete policy would keep billing for many deleted checkpoints."""
    branch_from: Name | None = None
    """A checkpoint, `DIR/RUN/STEP`, to continue from under a new name. `podctl branch` sets this key."""

    def is_due_at(self, step: int) -> bool:
        return any(every and step % every == 0 for every in (self.every, self.keep_every))


class WeightsAndBiases(Section):
    project: Name
    """The project to log to. The API key comes from `$WANDB_API_KEY`."""
    entity: Name | None = None
    """The team to log to. Null uses the API key's default."""


class Tracking(Section):
    tensorboard: bool = True
    """Write TensorBoard's event files to `DIR/RUN/tensorboard`."""
    wandb: WeightsAndBiases | None = None
    """Send the metrics to Weights & Biases."""


class Recipe(StepSpec):
    accelerator: str | None = None
    """The TPU that `plan` assumes if you name none, such as `v6e-16`. The recipe may run on any pod."""
    tokenizer: Name = "bytes"
    """`bytes`, a Hub id, a `tokenizer.json`, a SentencePiece `.model`, or a folder with either file. With
    `model.from`, the default is that model's tokenizer.

    `bytes` has 259 ids: the 256 bytes, then padding, start and end. In pre-training, each document is put
    between a start and an end token. Each of the two is the first of these that exists:

    1. `bos_token` or `eos_token` in `tokenizer_config.json`, and then in `special_tokens_map.json`.
    2. The token that the tokenizer itself adds before or after a text, such as `[CLS]` or `[SEP]`.
    3. For the end, a usual token such as `<|endoftext|>`. For the start, the end token.

    In a document, text that spells out a special token stays plain text. The ids follow the tokenizer's file,
    as those of `PreTrainedTokenizerFast` do. For a few models, such as SmolLM2 and Flan-T5, `AutoTokenizer`
    in transformers 5 replaces the file's rules and splits some spaces differently.
    """
    chat_template: Name | None = None
    """A Jinja file, or `plain`. Null uses the tokenizer's template, or its `tool_use` one for a record with
    tools.

    `plain` writes `role:`, a line break and the text. It is the template of the `bytes` tokenizer.

    As in transformers, a special token that is spelled out in a message becomes that token. Filter such
    records out of data that you do not trust, because they can end a turn or forge one.

    The ids are those of transformers' `apply_chat_template`. The loss covers all that the model would write:
    from the end of the generation prompt through the token that ends the turn. The template needs no
    `generation` tags. podctl deliberately differs from transformers and TRL in these cases:

    - If the template hides an earlier answer's reasoning (Qwen 3), or moves the system message or tools past
      that answer, podctl makes an extra example that ends with it. It refuses such a preference pair.
    - If the template drops the last answer's reasoning (DeepSeek-R1) or the system message (Mistral 0.3),
      podctl joins the generation prompt and the answer, which is what the model sees when it generates.
    - If the template cannot express a part at all, such as a tool call in Gemma 3, the record is refused.
    - If the template would add a think block before the answer's own, that one is passed as reasoning. With
      thinking off, the record is refused.
    - If the template needs arguments as text, call ids of nine characters, or `system` in place of
      `developer`, podctl converts them.
    - If the template does not end the last turn (GLM), podctl adds the end token, as TRL does.
    - If the template prints the date, it gets a fixed day, so that a resumed run has the same batches.
    - Where TRL's `generation` tags mark other tokens than the rule above, podctl follows the rule.
    """
    chat_template_kwargs: Options = {}  # noqa: RUF012 (pydantic copies it)
    """Variables for the chat template, such as `enable_thinking: false`. A record's own values win."""
    generation_config: GenerationConfig = {}  # noqa: RUF012 (pydantic copies it)
    """End tokens and sampling defaults, with the keys of transformers' `generation_config.json`.

    `model.from` fills this in from the model's `generation_config.json` or, without one, its `config.json`.
    Your keys win, and `null` removes one. An export writes them all, but podctl itself uses only
    `eos_token_id`. Generation stops at those ids, at the tokenizer's end token, and at the token that ends
    the template's turn. With a tokenizer other than the model's, an id counts only if it is a special token.
    """
    data: Data
    """What to train on, and how it is packed into rows."""
    checkpoint: Checkpoint = Checkpoint()
    """Where and how often to save checkpoints."""
    eval: Eval | None = None
    """Score benchmarks of lm-evaluation-harness during training.

    The weights are scored on the training devices, in `train.precision`. This changes no loss, and `plan`
    does not count the memory that it needs. The tasks are loaded before step 1, and a mistake there ends the
    run. Later, a failing task, a lack of device memory or a stop costs only that step's scores, with a
    warning. Any other fault of the devices is a crash, as in a train step. The scores appear in the metrics
    as `eval/TASK/METRIC`.
    """
    tracking: Tracking = Tracking()
    """Experiment trackers that receive the metrics when podctl runs the trainer."""
    export: StrictBool | Name = False
    """Export the final weights for transformers to this new folder, or with `true` to `DIR/RUN/export`."""
    requirements: Requirements = []  # noqa: RUF012 (pydantic copies it)
    """Python packages that your own code needs, as a list or as a `.txt` file.

    Each is a name with any version limits, such as `einops>=0.8`, or `NAME @ URL`. There may be 500. Paths,
    pip's options and URLs that contain a token are refused. The trainer's own packages keep their locked
    versions. Pin yours too, because a replacement pod installs them again.
    """

    @field_validator("accelerator")
    @classmethod
    def _check_accelerator(cls, name: str | None) -> str | None:
        try:
            return name and parse_accelerator(name).name
        except RequestError as error:
            raise InvalidValue("", error.message.rstrip("."), error.hint) from None

    @field_validator("export", mode="before")
    @classmethod
    def _check_export(cls, export: Any) -> Any:
        if not (export is None or isinstance(export, bool) or (isinstance(export, str) and export)):
            raise ValueError("should be a folder, true or false")
        return export or False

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
        """Every `file.py:name` in the recipe except the sources' transforms, by its key."""
        reward = self.reward_function
        return self.own_code | ({("rl", "reward_function"): reward} if reward else {})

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
        """Return a pin for each checkpoint that the run needs until it has saved one of its own."""
        origins = (model.origin or "" for model in self.models_by_key.values())
        checkpoints = [origin.removeprefix(RUN_PREFIX) for origin in origins if origin.startswith(RUN_PREFIX)]
        parent = self.checkpoint.branch_from
        return [Pin(*split_checkpoint(path), run) for path in ([parent] if parent else checkpoints)]

    def to_short_settings(self) -> dict[str, Any]:
        """Return settings to show to a user, without unused task sections or the sources' defaults."""
        settings, data = self.to_settings(), self.data
        for key in ("dpo", "rl"):
            if getattr(self, key) == Recipe.model_fields[key].default and self.task in ("pretrain", "sft"):
                del settings[key]
        for section, stored in ((data, settings["data"]), (data.held_out, settings["data"]["held_out"])):
            if section and section.sources:
                stored["sources"] = [source.model_dump(exclude_defaults=True) for source in section.sources]
        return settings

    def to_settings(self) -> dict[str, Any]:
        """Return every key with its value, so that a stored recipe never depends on a later default."""
        settings = self.model_dump(mode="json")
        settings["data"] |= {"lanes": self.lanes, "max_segments": self.data.segment_limit}
        return settings
