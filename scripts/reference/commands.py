"""The command reference, from the same docstrings and options as `--help`."""

import re
from collections.abc import Iterator
from typing import Any

import typer.main

from podctl.cli.app import COMMANDS, build_app, command_named
from podctl.cli.help import description_and_examples, parameter_groups, parameter_row
from scripts.reference.markdown import GENERATED, table

_INTRODUCTION = f"""\
# Command reference

{GENERATED}

`podctl COMMAND --help` prints the same text. With `--json`, standard output is [JSON](json.md) and nothing
else. podctl keeps its state in `$PODCTL_HOME`, by default `~/.local/state/podctl` on Linux.

| Exit status | Meaning |
|---|---|
| 0 | The command succeeded. A run that it followed has succeeded or was stopped |
| 1 | The work failed: a worker is unreachable, the pod is busy, or the trainer crashed |
| 2 | The request was wrong: a bad recipe, name or option |
| 130 | You pressed Ctrl-C. That cancels a launch before its start, and afterwards only detaches |
"""
# Options, variables, paths with a variable, and characters that Markdown would take for markup.
_LITERAL = re.compile(r"(`[^`]*`)|((?<![\w-])--[a-z][\w-]*|\$[A-Z_]+(?:/[\w/.]*\w)?|[*~](?:/[\w/.]*\w)?)")


def render() -> str:
    app = typer.main.get_command(build_app())
    lines = [_INTRODUCTION, *_parameter_tables(app)]
    for heading, section in COMMANDS.items():
        lines.append(f"## {heading}\n")
        for name in section:
            command = command_named(app, name)
            description, examples = description_and_examples(command)
            lines += [f"### `{name}`\n", f"{_markdown(description)}\n", "```sh", *examples, "```\n"]
            lines += _parameter_tables(command)
    return "\n".join(lines)


def _parameter_tables(command: Any) -> Iterator[str]:
    def row(parameter: Any) -> list[str]:
        spelling, meaning = parameter_row(parameter, typer.Context(command))
        limit = f" The limit is {parameter.max:,.0f}." if parameter.max and parameter.max < 1e6 else ""
        return [f"`{spelling}`", _markdown(meaning) + limit]

    for heading, parameters in parameter_groups(command).items():
        yield table([heading, "Meaning"], map(row, parameters)) + "\n"


def _markdown(text: str) -> str:
    return _LITERAL.sub(lambda match: match[1] or f"`{match[2]}`", text)
