"""`docs/reference/json.md`, from the docstrings of the types that the commands print.

The docstrings under the fields are read from the source, so that no command pays for them at start-up.
"""

import ast
import dataclasses
import inspect
import re
import types
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from podctl.deploy.tuning import Tuning
from podctl.operations.bench import Bench
from podctl.planning.report import Plan
from podctl.pods.gcp.compute.resources import ComputeEngineResources
from podctl.pods.pod import PodDetails, PodSummary
from podctl.remote.doctor.findings import Finding
from podctl.remote.worker.runner.hooks import Notification
from podctl.runs.comparison import ComparedRun
from podctl.runs.housekeeping import Checkpoint
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor.queue import QueueRow
from podctl.runs.supervisor.survey import list_runs
from podctl.views.command_output import CommandResult
from scripts.reference.markdown import GENERATED, link, listed, table
from trainer.data.check.report import CheckReport
from trainer.evaluation import results
from trainer.operations.data import PreviewRow
from trainer.spec.accelerators import AcceleratorSummary
from trainer.spec.metrics import StepMetrics
from trainer.spec.recipe.json_schema import attribute_docstrings

_INTRODUCTION = f"""\
# JSON reference

{GENERATED}

With `--json`, a command prints JSON and nothing else on standard output. Notes and errors go to standard
error. Durations are in seconds, sizes in bytes, and points in time in seconds since 1970.
The [command reference](commands.md) lists each command's options."""

# A type gives its docstring and a table of its fields. A module or a function gives only its docstring.
_SECTIONS: dict[str, list[Any]] = {
    "`status`": [Snapshot],
    "`runs`": [list_runs],
    "`metrics`": [StepMetrics],
    "`queue`": [QueueRow],
    "`checkpoints`": [Checkpoint],
    "`compare`": [ComparedRun],
    "`plan`": [Plan],
    "`bench`": [Bench],
    "`bench --tune`": [Tuning],
    "`eval`": [results, results.TaskSettings, results.SourceResults],
    "`exec`": [CommandResult],
    "`doctor`": [Finding],
    "`pod ls`": [PodSummary],
    "`pod show`": [PodDetails, "### States in Compute Engine", ComputeEngineResources.state],
    "`pod accelerators`": [AcceleratorSummary],
    "`data preview`": [PreviewRow],
    "`data check`": [CheckReport],
    "Notifications": [Notification],
}
_JSON_TYPES = {
    int: "integer",
    float: "number",
    str: "string",
    bool: "boolean",
    types.NoneType: "null",
    Any: "any",
}

Headings = dict[type, str]  # under which each type is described


def render() -> str:
    headings = {item: title for title, items in _SECTIONS.items() for item in items if _is_record(item)}
    blocks = [_INTRODUCTION]
    for title, items in _SECTIONS.items():
        blocks.append(f"## {title}")
        for item in items:
            if _is_record(item):
                blocks += describe(item, title, headings)
            else:
                blocks += _paragraphs(item if isinstance(item, str) else item.__doc__)
    return "\n\n".join(blocks) + "\n"


def describe(record: type, section: str, headings: Headings, path: str = "") -> Iterator[str]:
    """Yield the blocks for a type, and then for each type in its fields that has no heading yet."""
    (source,) = ast.parse(inspect.getsource(record)).body
    assert isinstance(source, ast.ClassDef)
    meanings = {name: " ".join(text.split()) for name, text in attribute_docstrings(record).items()}
    fields, paragraphs = _fields(record), _paragraphs(ast.get_docstring(source) or "")
    for base in (base for base in headings if base.__name__ in map(ast.unparse, source.bases)):
        fields = {name: hint for name, hint in fields.items() if name not in _fields(base)}
        paragraphs.append(f"It has the fields of {link(headings[base], headings[base])}, and these:")
    if missing := [name for name in fields if not meanings.get(name)]:
        raise ValueError(
            f"{record.__module__}.{record.__name__} has no docstring under {', '.join(missing)}."
        )

    nested = {}
    for name, hint in fields.items():
        for inner in _records_in(hint):
            if inner not in headings:
                headings[inner], nested[inner] = f"`{path}{name}` in {section}", f"{path}{name}."
    rows = [(f"`{name}`", _json_type(hint, headings), meanings[name]) for name, hint in fields.items()]
    yield from (paragraph for paragraph in paragraphs if not _has_list(paragraph))
    yield table(["Field", "Type", "Meaning"], rows)
    yield from filter(_has_list, paragraphs)
    for inner, inner_path in nested.items():
        yield f"### {headings[inner]}"
        yield from describe(inner, section, headings, inner_path)


def _is_record(hint: Any) -> bool:
    if not isinstance(hint, type):
        return False
    is_named_tuple = hasattr(hint, "_fields")
    return (
        issubclass(hint, BaseModel)
        or dataclasses.is_dataclass(hint)
        or typing.is_typeddict(hint)
        or is_named_tuple
    )


def _fields(record: type) -> dict[str, Any]:
    hints = typing.get_type_hints(record)
    return {name: hints[name] for name in getattr(record, "model_fields", hints)}


def _records_in(hint: Any) -> Iterator[type]:
    if _is_record(hint):
        yield hint
    for argument in typing.get_args(hint):
        yield from _records_in(argument)


def _json_type(hint: Any, headings: Headings) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if _is_record(hint):
        return link("object", headings[hint])
    if origin is typing.Literal:
        return listed(arguments)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_json_type(argument, headings) for argument in arguments)
    if origin is dict:
        return f"map to {_json_type(arguments[1], headings)}"
    if origin is list or (origin is tuple and arguments[-1] is ...):
        return f"list of {_json_type(arguments[0], headings)}"
    if origin is tuple:
        return f"[{', '.join(_json_type(argument, headings) for argument in arguments)}]"
    return _JSON_TYPES[hint]


def _paragraphs(docstring: str) -> list[str]:
    """A list stays with the paragraph that introduces it."""
    return [paragraph for paragraph in re.split(r"\n\n(?!- )", inspect.cleandoc(docstring)) if paragraph]


def _has_list(paragraph: str) -> bool:
    return "\n- " in paragraph
