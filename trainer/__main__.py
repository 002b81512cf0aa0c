"""`python -m trainer RECIPE` is one process of a run. `docs/own-code.md` describes its use alone."""

import argparse
import contextlib
import gc
import os
import sys
import traceback
from pathlib import Path

from trainer.runtime.hardware import remove_own_lock
from trainer.runtime.heartbeat import Heartbeat, enable_stack_dumps
from trainer.spec.accelerators import PLATFORMS
from trainer.spec.errors import FinalError, RequestError, TransientError, UserError, is_disk_full
from trainer.spec.events import EventWriter
from trainer.spec.faults import is_transient
from trainer.spec.open_files import allow_many_files
from trainer.spec.recipe.loader import read_recipe
from trainer.spec.sources.files import is_url
from trainer.training.report import Reporter

# The trainer saved and stopped on SIGTERM (EX_TEMPFAIL). The runner uses the same number.
INTERRUPTED = 75


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m trainer", description="Train the model of a recipe.")
    add = parser.add_argument
    add("recipe", type=Path, help="a YAML file")
    add(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a recipe key; VALUE is YAML"
    )
    add("--name", help="the run's folder under checkpoint.dir (default: the recipe's name)")
    add(
        "--run-id",
        metavar="ID",
        help="refuse a folder that a run with another id has claimed (default: --resume takes over any)",
    )
    add(
        "--resume",
        nargs="?",
        const="always",
        default="never",
        choices=("never", "if-saved", "always"),
        help="continue from the newest checkpoint; `always` fails if there is none "
        "(default: never, which refuses a folder that has one)",
    )
    add("--platform", choices=PLATFORMS, help="refuse to train on anything else")
    add("--devices", type=int, help="refuse to train on any other number of devices")
    add(
        "--hardware",
        action="append",
        metavar="NAME",
        help="apply this hardware section; may be repeated (default: the platform's)",
    )
    add(
        "--events",
        type=Path,
        default=os.environ.get("PODCTL_EVENTS"),
        help="append events to this file (default: $PODCTL_EVENTS)",
    )
    add("--staged-root", metavar="DIR", help="look for the recipe's local files under DIR first")
    return parser.parse_args()


def _train(arguments: argparse.Namespace, events: EventWriter) -> int:
    enable_stack_dumps()
    draft = read_recipe(arguments.recipe, arguments.set)
    report = Reporter(events, Heartbeat.from_environment())
    report.phase("loading")
    gc.disable()
    # Import these only now, so that a mistake in the recipe is reported without waiting for JAX.
    from trainer.runtime.buckets import configure_buckets

    configure_buckets(for_orbax=True)
    from trainer.runtime import hardware
    from trainer.runtime.cluster import Cluster, Membership, keep_programs_identical
    from trainer.training.loop import Loop
    from trainer.training.prepare import prepare
    from trainer.training.start import RunSetup

    # The libraries' objects are never freed, and a garbage collection that scanned them would stall all
    # hosts.
    gc.freeze()
    gc.enable()
    report.phase("joining")
    hardware.choose_platform(arguments.platform)
    cluster = Cluster(Membership.from_environment(), report.heartbeat)
    devices = hardware.find_devices(arguments.platform, arguments.devices)
    keep_programs_identical(devices[0].platform)
    resolved = draft.resolve(arguments.hardware or [devices[0].platform])
    if resolved.hardware_sections:
        report.say(f"hardware sections: {', '.join(resolved.hardware_sections)}")
    if resolved.overridden:
        report.say(f"they override {', '.join(resolved.overridden)}")
    if resolved.stage:
        raise RequestError(
            "The trainer alone runs no stages.",
            hint="Launch the recipe with podctl, or add --set stages=null",
        )
    parent = resolved.recipe.checkpoint.dir or "checkpoints"
    parent = parent.rstrip("/") if is_url(parent) else os.path.abspath(os.path.expanduser(parent))
    folder = f"{parent}/{arguments.name or arguments.recipe.stem}"
    setup = RunSetup(
        resolved.recipe, folder, arguments.staged_root, arguments.resume, devices, arguments.run_id
    )
    try:
        loop = Loop(prepare(setup, cluster, report), cluster, report)
        finished = loop.train()
    finally:
        if cluster.is_leader:
            setup.claim.give_up()
    cluster.leave()
    if loop.input_fault:
        raise loop.input_fault
    return 0 if finished else INTERRUPTED


def main() -> int:
    arguments = _parse_arguments()
    events = EventWriter(arguments.events)
    allow_many_files()
    try:
        return _train(arguments, events)
    except UserError as error:
        # A server that a new run has never reached is more likely a missing route than an outage.
        may_retry = isinstance(error, TransientError) or (arguments.resume != "never" and is_transient(error))
        return _explain(error, events, may_retry=may_retry)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if is_disk_full(error):
            return _explain(
                FinalError(f"The disk is full: {error}.", hint="Free some space, then resume."), events
            )
        traceback.print_exc()
        with contextlib.suppress(OSError):
            message = f"{type(error).__name__}: {error}"
            events.emit(
                "error", message=message, hint=None, is_explained=False, is_passing=is_transient(error)
            )
        return 1


def _explain(error: UserError, events: EventWriter, *, may_retry: bool = False) -> int:
    print(f"error: {error.message}", *filter(None, [error.hint]), sep="\n", file=sys.stderr)
    kind = {"is_explained": True, "is_final": isinstance(error, FinalError), "is_passing": may_retry}
    with contextlib.suppress(OSError):  # The disk may be full.
        events.emit("error", message=error.message, hint=error.hint, has_diverged=error.has_diverged, **kind)
    return error.exit_status


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    sys.stderr.flush()
    remove_own_lock()
    # After a failure, JAX's exit handler would wait minutes for the other processes.
    os._exit(status)
