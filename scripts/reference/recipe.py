"""The recipe reference: every key with its docstring, and the tables that the code holds as data."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic.fields import FieldInfo

from scripts.reference.markdown import GENERATED, link, listed, table
from trainer.data.tokenization.conversation import MAX_MESSAGES
from trainer.data.tokenization.template import REASONING_KEYS
from trainer.spec.families import FAMILIES, PRESETS
from trainer.spec.families.family import SIZE_KEYS
from trainer.spec.recipe.json_schema import FileKeys, Schema, describe, section_schemas
from trainer.spec.recipe.overlays import MAX_EXTENDS, section_of
from trainer.spec.recipe.resuming import who_may_change
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.section import Section
from trainer.spec.recipe.stages import MAX_STAGES, Stage
from trainer.spec.recipe.yaml_file import MAX_DEPTH, MAX_VALUES
from trainer.spec.sources import files
from trainer.spec.text import MAX_BYTES
from trainer.tasks.encodings import columns, messages

_INTRODUCTION = f"""\
# Recipe reference

{GENERATED}

This page lists every key of a recipe, with its rules and limits. [Recipes](../recipes.md) shows how to write
one. Only `model` and `data.sources` are required, and `null` clears an optional key.

The column "Change" says how a run that has started can change a key with `--set`. "resume" means that
`podctl resume` and `podctl branch` both can, "branch" that only a branch can, and "no" that it takes a new
run. If a key "applies only if" something holds, `--set` and `--grid` refuse it when that does not hold.

A recipe is YAML 1.2, so `3e-4` is a number and `no` is text. An unknown key is an error, even in a section
that does not apply. A file may be UTF-8 or UTF-16, with up to {MAX_BYTES >> 10} KiB, {MAX_DEPTH} levels of
nesting and {MAX_VALUES:,} values once aliases are expanded. It may have {MAX_EXTENDS} ancestors through
`extends`, and {MAX_STAGES} stages."""

_TYPE_NAMES = {"array": "list", "boolean": "true or false", "object": "mapping", "string": "text"}
_BOUNDS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}
_INT32_LIMIT = 2**31  # Every integer has this bound, so it is not worth showing.
_LISTS_OF_SECTIONS = ("data.sources", "stages")
_SAME_KEYS_AS = {"data.held_out.sources": "data.sources", "rl.reward_model": "model"}
_FORMATS = {
    "jsonl": ("JSON", "A line, or an object in a top-level array"),
    "text": ("Text", "A line, or the file with `document: file`"),
    "csv": ("CSV", "A row. The first row names the columns"),
    "parquet": ("Parquet", "A row. Only the columns in use are fetched"),
    "arrow": ("Arrow", "A row"),
    "array_record": ("ArrayRecord", "A `tf.train.Example`, JSON or text. Not read from the Hub"),
    "tfrecord": ("TFRecord", "A `tf.train.Example`, JSON or text"),
}


def render() -> str:
    blocks = [
        _INTRODUCTION,
        "## Top level",
        *_section([Recipe, FileKeys], "", section_schemas()),
        *_presets(),
        *_chat_records(),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _section(
    owners: list[type[Section]], prefix: str, schemas: dict[str, Schema], details: str = ""
) -> Iterator[str]:
    """Yield a section's table, its own details, its keys' details, and then its subsections."""
    keys = [(owner, key, field) for owner in owners for key, field in owner.fields_by_key().items()]
    yield table(
        ["Key", "Values", "Default", "Change", "Meaning"],
        (_row(owner, prefix, key, schemas[owner.__name__]["properties"][key]) for owner, key, _ in keys),
    )
    yield details
    for owner, key, field in keys:
        if not section_of(field.annotation) and (description := describe(owner, key)).details:
            yield from (f"### `{prefix}{key}`", *description)
            yield from _tables_for(prefix + key)
    for owner, key, field in keys:
        if (inner := section_of(field.annotation)) and prefix + key not in _SAME_KEYS_AS:
            summary, text = describe(owner, key)
            # Its details need no heading of their own, which would have the same anchor as this one.
            yield from (f"## {_title(prefix + key)}", summary if text else "")
            yield from _section([inner], f"{prefix}{key}.", schemas, text)


def _title(path: str) -> str:
    return f"Each of `{path}`" if path in _LISTS_OF_SECTIONS else f"`{path}`"


def _row(owner: type[Section], prefix: str, key: str, schema: Schema) -> list[str]:
    field, path, name = owner.fields_by_key()[key], prefix + key, f"`{key}`"
    summary, details = describe(owner, key)
    has_table = section_of(field.annotation) is not None
    if has_table or details:
        name = link(name, _title(_SAME_KEYS_AS.get(path, path)))
    # A section that is always there has no answer of its own, and a run's stored recipe has no file keys.
    is_container = has_table and (field.default is not None and path != "data.sources")
    change = "" if is_container or owner in (FileKeys, Stage) else who_may_change(path) or "no"
    return [name, _values(key, schema), _default(key, field), change, summary]


def _values(key: str, schema: Schema) -> str:
    forms = [form for form in schema["anyOf"] if form.get("type") != "null"]
    if any("items" in form for form in forms):  # Any list can also be changed by its items' numbers.
        forms = [form for form in forms if "patternProperties" not in form]
    return "text" if key == "preset" else " or ".join(map(_form, forms))


def _form(form: Schema) -> str:
    if choices := form.get("enum") or ("const" in form and [form["const"]]):
        return listed(choices)
    if ".py" in form.get("pattern", ""):
        return "`FILE.py:NAME`"
    bounds = [
        f"{sign} {form[word]:g}"
        for word, sign in _BOUNDS.items()
        if form.get(word, _INT32_LIMIT) < _INT32_LIMIT
    ]
    kind = form.get("type", "object")
    return f"{_TYPE_NAMES.get(kind, kind)} {', '.join(bounds)}".strip()


def _default(key: str, field: FieldInfo) -> str:
    if field.is_required():
        return "the preset's" if key in SIZE_KEYS else "required"
    if isinstance(field.default, Section):
        return ""
    return "`" + json.dumps(field.default).replace('"', "") + "`"


def _tables_for(path: str) -> Iterator[str]:
    if path == "model.from":
        multimodal = [family.multimodal_type for family in FAMILIES.values() if family.multimodal_type]
        yield (
            "**Architectures.** The `model_type` in `config.json` must be one of "
            f"{listed(sorted(FAMILIES))}. Of a multimodal {listed(multimodal)}, only the text model is "
            "loaded. `podctl` is the type of an export that fits no other. `cohere2_moe` is read only as "
            "podctl exports it, with RMSNorm and no experts."
        )
    if path == "data.sources.files":
        suffixes = _grouped(files._FORMATS)
        yield table(
            ["Format", "Suffixes", "A record is"],
            (
                [_FORMATS[name][0], listed(suffixes[name]), _FORMATS[name][1]]
                for name in get_args(files.Format)
            ),
        )
        yield (
            f"These formats may be compressed, with one of {listed(files._COMPRESSIONS)} added: "
            f"{', '.join(_FORMATS[name][0] for name in files._COMPRESSIBLE)}. A name may also end in a "
            "shard's number, as in `.tfrecord-00001-of-00016`. A lane can read a CSV, TFRecord or compressed "
            "file, or a JSON array, only from its start. So with fewer such files than lanes, several lanes "
            "read through the same file, which is slower."
        )


def _presets() -> Iterator[str]:
    def row(name: str, keys: dict[str, Any]) -> list[str]:
        options = (f"{key}: {json.dumps(value)}" for key, value in keys.items() if key not in SIZE_KEYS)
        return [f"`{name}`", *(str(keys[key]) for key in SIZE_KEYS), listed(options)]

    yield "## Presets"
    headings = [f"`{key}`" for key in ("model.preset", *SIZE_KEYS)]
    yield table([*headings, "Also"], (row(name, keys) for name, keys in PRESETS.items()))


def _chat_records() -> Iterator[str]:
    answers = dict.fromkeys([*columns._ANSWERS, *columns._QUESTIONS.values()])
    pairs = "; ".join(f"`{chosen}` and `{rejected}`" for chosen, rejected in columns._PAIRS.items())
    yield "## Chat records"
    yield (
        "Every post-training task reads records as OpenAI's fine-tuning files, ShareGPT, Alpaca, "
        "LLaMA-Factory, Axolotl and TRL write them. Column names may have any letter case, and spaces for "
        "underscores. In a CSV cell, a list is written as JSON or as Python prints it. Rename other columns "
        "with a `transform`."
    )
    yield table(
        ["Part", "Columns"],
        [
            ["A chat", f"{listed(columns._CHATS)}. When it serves as a prompt, its last answer is dropped"],
            [
                "A prompt",
                f"`prompt`. Otherwise all of {listed(columns._QUESTIONS)} that the record has, and then "
                "`context`, joined by blank lines",
            ],
            ["A system message", listed(columns._SYSTEM)],
            ["Earlier turns", "`history`, whose answers `sft` trains on too"],
            ["An answer, for `sft`", listed(answers)],
            ["A pair, for `dpo` and `reward`", pairs],
            ["For the template", "`tools` or `functions`, and `chat_template_kwargs`"],
            [
                "No template, for `sft`",
                "`text`, all of which is trained on; `input_ids`, with `labels`, `completion_mask` or "
                "`assistant_masks`; or Axolotl's `segments`",
            ],
        ],
    )
    yield (
        "A `prompt` and its answers stay plain text if they are strings and the record has no chat, system "
        "message or tools. Everything else goes through the [chat template](#chat_template). A pair with no "
        "prompt column uses the start that its two sides share. Images, audio, video, KTO's undesirable "
        f"answers and chats of over {MAX_MESSAGES:,} messages are refused."
    )
    yield table(
        ["Part of a message", "Keys"],
        [
            ["Role", "`role`, `from`"],
            ["Text", "`content`, `value`, `text`, as a string or a list of parts"],
            ["Reasoning", f"{listed(REASONING_KEYS)}, or a `<think>` block in the text"],
            ["Tool calls", "`tool_calls`, `function_call`. The arguments are an object or its JSON"],
            ["Not trained on", f"0 or false in any of {listed(messages._TRAINING_FLAGS)}"],
        ],
    )
    yield table(
        ["Role", "Accepted names"],
        ([f"`{role}`", listed(names)] for role, names in _grouped(messages._ROLES).items()),
    )


def _grouped(mapping: Mapping[str, str]) -> dict[str, list[str]]:
    return {value: [key for key in mapping if mapping[key] == value] for value in mapping.values()}
