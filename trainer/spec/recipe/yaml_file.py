"""Read and write YAML. The reader records each key's line, and refuses a document that is too large."""

import io
import re
import warnings
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from trainer.spec.errors import RequestError

MAX_DEPTH = 20
MAX_VALUES = 20_000

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Document:
    value: Any
    lines: dict[KeyPath, int]


def parse_yaml(text: str, name: str, max_values: int = MAX_VALUES) -> Document:
    """Parse YAML 1.2, in which `3e-4` is a number and `no` is a string. `name` starts each error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            lines = _measure(text, name, max_values)
            return Document(YAML(typ="safe", pure=True).load(text), lines)
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, name) from None
    except (YAMLError, ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        # ruamel lets Python's own errors through for impossible dates, keys and versions.
        problem = str(error).partition("\n")[0]
        raise RequestError(
            f"{name}: invalid YAML: {problem}.", hint="Put quotes around odd values."
        ) from None


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        """Put double quotes around text that ruamel would read back as something else.

        Inside brackets, it reads a bare `?a` as a mapping and refuses a bare `:a`. Inside single quotes,
        it folds some line breaks into spaces.
        """
        needs_quotes = text.startswith(("?", ":")) or not text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if needs_quotes else None)


_Representer.add_representer(str, _Representer.represent_text)


def dump_yaml(value: Any, *, in_one_line: bool = False) -> str:
    """Write YAML that `parse_yaml` reads back as the same value, with its keys in their order."""
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.Representer = _Representer
    writer.default_flow_style, writer.width = in_one_line, 1 << 30
    writer.representer.sort_base_mapping_type_on_output = False
    writer.representer.ignore_aliases = lambda _: True
    writer.dump(value, text)
    return text.getvalue()


def flow_yaml(value: Any) -> str:
    """Write a value on one line, as `--set` takes it."""
    return dump_yaml([value], in_one_line=True).strip()[1:-1]


def _syntax_error(error: MarkedYAMLError, text: str, name: str) -> RequestError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    problem = str(error.problem)
    hint = "Check the indentation, brackets and quotes there."
    if "duplicate key" in problem:
        problem, hint = problem.partition(" with value")[0], "Keep one of the two."
    elif re.search("[\t\xa0]", "".join(text.splitlines()[max(line - 2, 0) : line])):
        hint = "Use plain spaces there, not tabs or no-break spaces."
    elif error.context and error.context_mark and error.context_mark.line + 1 != line:
        problem += f", {error.context} that starts on line {error.context_mark.line + 1}"
    return RequestError(f"{name}:{line}: invalid YAML: {problem}.", hint=hint)


@dataclass
class _Collection:
    path: KeyPath
    is_mapping: bool
    anchor: str | None
    values_before: int
    children: int = 0
    key: str = ""
    height: int = 1


def _measure(text: str, name: str, max_values: int) -> dict[KeyPath, int]:
    """Map keys to lines, and enforce the limits on the event stream, before any alias is expanded."""
    lines: dict[KeyPath, int] = {}
    anchors: dict[str | None, tuple[int, int]] = {}  # each anchor's number of values and height
    stack: list[_Collection] = []
    values = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        line, height = event.start_mark.line + 1, 0
        if isinstance(event, events.CollectionEndEvent):
            closed = stack.pop()
            height = closed.height
            anchors[closed.anchor] = (values - closed.values_before, height)
        elif isinstance(event, events.NodeEvent):
            path = _next_path(stack, event)
            lines.setdefault(path, line)
            size = 1
            if isinstance(event, events.CollectionStartEvent):
                is_mapping = isinstance(event, events.MappingStartEvent)
                stack.append(_Collection(path, is_mapping, event.anchor, values))
            elif isinstance(event, events.AliasEvent):
                if any(parent.anchor == event.anchor for parent in stack):
                    raise RequestError(f"{name}:{line}: the alias *{event.anchor} is inside its own anchor.")
                size, height = anchors.get(event.anchor, (1, 0))
            values += size
        if stack:
            stack[-1].height = max(stack[-1].height, height + 1)
        if len(stack) + height > MAX_DEPTH:
            raise RequestError(f"{name}:{line}: nested deeper than the limit of {MAX_DEPTH} levels.")
        if values > max_values:
            raise RequestError(
                f"{name}:{line}: more than the limit of {max_values:,} values, with aliases expanded.",
                hint="Remove aliases that repeat other aliases.",
            )
    return lines


def _next_path(stack: list[_Collection], event: events.NodeEvent) -> KeyPath:
    if not stack:
        return ()
    parent = stack[-1]
    parent.children += 1
    if not parent.is_mapping:
        return (*parent.path, parent.children - 1)
    if parent.children % 2:
        parent.key = str(getattr(event, "value", "?"))
    return (*parent.path, parent.key)
