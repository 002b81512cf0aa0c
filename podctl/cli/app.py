"""Wires the commands together."""

import importlib
from collections.abc import Callable
from typing import Annotated

import typer

# In the order of the help. Each name leads to a module of this package, and a function there.
_COMMANDS = {
    "plan": "plan.plan",
    "recipes": "comparing.recipes",
    "launch": "launching.launch",
    "sweep": "experiments.sweep",
    "branch": "experiments.branch",
    "status": "watching.status",
    "logs": "watching.logs",
    "metrics": "watching.metrics",
    "runs": "watching.runs",
    "stop": "launching.stop",
    "resume": "launching.resume",
    "watch": "watch.watch",
    "profile": "watching.profile",
    "compare": "comparing.compare",
    "report": "comparing.report",
    "show": "comparing.show",
    "checkpoints": "housekeeping.checkpoints",
    "rm": "housekeeping.rm",
    "gc": "housekeeping.gc",
    "export": "models.export",
    "generate": "models.generate",
    "eval": "evaluation.evaluate",
    "exec": "shells.execute",
    "attach": "shells.attach",
    "push": "copying.push",
    "pull": "copying.pull",
    "forward": "shells.forward",
    "doctor": "doctor.doctor",
    "bench": "bench.bench",
}


def build_app(first_word: str | None = None) -> typer.Typer:
    """If the word names a command, only that one is imported and built, which saves every command time."""
    # Plain help, because Rich would read `node[01-16]` as markup, and takes time to import.
    app = typer.Typer(
        callback=_podctl, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    names = [*_COMMANDS, *_GROUPS]
    for name in [first_word] if first_word in names else names:
        if name in _GROUPS:
            app.add_typer(_GROUPS[name](), name=name)
        else:
            module_name, function = _COMMANDS[name].split(".")
            module = importlib.import_module(f"podctl.cli.{module_name}")
            app.command(name, cls=module.LaunchCommand if name == "launch" else None)(
                getattr(module, function)
            )
    return app


def _queue_group() -> typer.Typer:
    from podctl.cli import queue

    return _with_commands(typer.Typer(invoke_without_command=True, callback=queue.queue), queue.move)


def _pod_group() -> typer.Typer:
    from podctl.cli import cloud, pods

    group = typer.Typer(no_args_is_help=True, help="Create, add, list, show and remove pods.")
    return _with_commands(
        group, cloud.create, pods.add, pods.ls, pods.show, pods.rm, pods.delete, pods.accelerators
    )


def _data_group() -> typer.Typer:
    from podctl.cli import data

    group = typer.Typer(no_args_is_help=True, help="Look at training data, check it, and convert it.")
    return _with_commands(group, data.preview, data.check, data.prepare)


_GROUPS = {"queue": _queue_group, "pod": _pod_group, "data": _data_group}


def _with_commands(group: typer.Typer, *commands: Callable[..., None]) -> typer.Typer:
    for command in commands:
        group.command()(command)
    return group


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
    """Train language models on a pod, from your laptop. Try: podctl launch --pod local llama"""
