"""Lay out `--help`: commands and options in groups, no line cut short, and examples at the end.

A command's docstring has a one-line summary, then its description, and then `Examples:` with one command
on each line. An option's `rich_help_panel` names its group. `scripts/reference` reads the same parts.
"""

import inspect
import re
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup

Rows = list[tuple[str, str]]

_MOST_UNGROUPED_OPTIONS = 8
_WIDEST_NAME = 22  # A longer name gets a line of its own.


def description_and_examples(command: Any) -> tuple[str, list[str]]:
    description, _, examples = inspect.cleandoc(command.help).partition("\n\nExamples:\n")
    return description, [line.strip() for line in examples.splitlines()]


def parameter_groups(command: Any) -> dict[str, list[Any]]:
    """Group the parameters by their headings, with the arguments first."""
    options = [parameter for parameter in command.params if not isinstance(parameter, TyperArgument)]
    groups = {"Arguments": [parameter for parameter in command.params if parameter not in options]}
    groups["Options"] = []
    for option in options:
        heading = option.rich_help_panel if len(options) > _MOST_UNGROUPED_OPTIONS else None
        groups.setdefault(heading or "Options", []).append(option)
    return {heading: parameters for heading, parameters in groups.items() if parameters}


def parameter_row(parameter: Any, context: Any) -> tuple[str, str]:
    """Return the parameter's two columns in the help: its spelling and its description."""
    if isinstance(parameter, TyperArgument):
        return re.sub(r"^\[(.*)]", r"\1", str(parameter.metavar)), str(parameter.help)
    spelling = parameter.get_help_record(context)[0].replace("<", "").replace(">", "")
    has_default = parameter.default is not None and not parameter.is_flag
    return spelling, f"{parameter.help} Default: {parameter.default}." if has_default else parameter.help


def _write_help(command: Any, context: Any, formatter: Any, commands: dict[str, Rows]) -> None:
    description, examples = description_and_examples(command)
    command.format_usage(context, formatter)
    formatter.write_paragraph()
    with formatter.indentation():
        formatter.write_text(description)
    options = {
        heading: [parameter_row(parameter, context) for parameter in parameters]
        for heading, parameters in parameter_groups(command).items()
    }
    for tables in (commands, options):
        longest = max((len(name) for rows in tables.values() for name, _ in rows), default=0)
        width = min(longest, _WIDEST_NAME)
        for heading, rows in tables.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), text) for name, text in rows], col_max=_WIDEST_NAME)
    with formatter.section("Examples"):
        formatter.write("".join(f"  {line}\n" for line in examples))  # Wrapping would break pasting.


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(argument.metavar for argument in parameter_groups(self).get("Arguments", ()))]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx, formatter, {})


class Group(TyperGroup):
    def command_tables(self) -> dict[str, dict[str, Any]]:
        """Return the commands to list, keyed by heading and then by name."""
        return {"Commands": dict(self.commands)}

    def format_help(self, ctx: Any, formatter: Any) -> None:
        commands = {
            heading: [(name, command.help.partition("\n")[0]) for name, command in table.items()]
            for heading, table in self.command_tables().items()
        }
        _write_help(self, ctx, formatter, commands)
