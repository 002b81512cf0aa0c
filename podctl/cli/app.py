"""Build the Typer app from the table of commands."""

import importlib
from typing import Annotated, Any

import typer

from podctl.cli.help import Command, Group

# The commands are grouped by their headings in the help. Each maps to MODULE.FUNCTION in this package.
COMMANDS = {
    "Train": {
        "launch": "launching.launch",
        "stop": "launching.stop",
        "resume": "launching.resume",
        "recipes": "recipes.recipes",
        "schema": "recipes.schema",
        "plan": "plan.plan",
    },
    "Watch": {
        "status": "inspecting.status",
        "logs": "inspecting.logs",
        "metrics": "inspecting.metrics",
        "runs": "inspecting.runs",
        "watch": "watch.watch",
        "report": "comparing.report",
        "profile": "inspecting.profile",
    },
    "Experiments": {
        "sweep": "launching.sweep",
        "branch": "launching.branch",
        "queue": "queue.queue",
        "queue move": "queue.move",
        "compare": "comparing.compare",
        "show": "comparing.show",
        "checkpoints": "housekeeping.checkpoints",
        "rm": "housekeeping.rm",
    },
    "Models": {"generate": "models.generate", "eval": "evaluation.evaluate", "export": "models.export"},
    "Data": {"data preview": "data.preview", "data check": "data.check", "data prepare": "data.prepare"},
    "Pod shells": {
        "attach": "shells.attach",
        "exec": "shells.execute",
        "push": "copying.push",
        "pull": "copying.pull",
        "forward": "shells.forward",
    },
    "Pods": {
        "pod create": "pods.create",
        "pod add": "pods.add",
        "pod ls": "pods.ls",
        "pod show": "pods.show",
        "pod rm": "pods.rm",
        "pod delete": "pods.delete",
        "pod accelerators": "pods.accelerators",
        "doctor": "doctor.doctor",
        "bench": "bench.bench",
        "gc": "housekeeping.gc",
    },
}
_GROUP_HELP = {
    "data": "Look at training data, check it and convert it.\n\nExamples:\npodctl data preview my.yml",
    "pod": "Create, add, list and remove pods.\n\nExamples:\npodctl pod ls",
}


def build_app(first_word: str | None = None) -> typer.Typer:
    """Build the app. If `first_word` names a command, import only that one, to shorten the start-up."""
    # Use plain help, because Rich would read `node[01-16]` as markup, and takes time to import.
    app = typer.Typer(
        cls=_Podctl,
        callback=_podctl,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    places = {name: place for section in COMMANDS.values() for name, place in section.items()}
    chosen = {name: place for name, place in places.items() if name.split()[0] == first_word} or places
    groups = {name.split()[0]: _group(name.split()[0]) for name in chosen if " " in name}
    for name, group in groups.items():
        app.add_typer(group, name=name)
    for name, place in chosen.items():
        module_name, function_name = place.split(".")
        module = importlib.import_module(f"podctl.cli.{module_name}")
        function, (group_name, _, last_word) = getattr(module, function_name), name.rpartition(" ")
        if name in groups:
            groups[name].callback(invoke_without_command=True)(function)
        else:
            command_class = module.LaunchCommand if name == "launch" else Command
            groups.get(group_name, app).command(last_word, cls=command_class)(function)
    return app


def _group(name: str) -> typer.Typer:
    if name in _GROUP_HELP:
        return typer.Typer(cls=Group, help=_GROUP_HELP[name], no_args_is_help=True)
    return typer.Typer(cls=Group, subcommand_metavar="[COMMAND]")  # `queue` is both a group and a command.


def command_named(group: Any, name: str) -> Any:
    for word in name.split():
        group = group.commands[word]
    return group


class _Podctl(Group):
    def command_tables(self) -> dict[str, dict[str, Any]]:
        return {
            heading: {name: command_named(self, name) for name in section}
            for heading, section in COMMANDS.items()
        }


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"podctl {version('podctl')}")
        raise typer.Exit


def _podctl(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train language models on a TPU pod, from your laptop.

    `podctl COMMAND --help` describes a command. The first example below needs no pod and no account.

    Examples:
        podctl launch --pod local llama
        podctl status
    """
