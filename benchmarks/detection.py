"""Who is blamed for a fault, and how soon: `.venv/bin/python -m benchmarks.detection [PART ...]`.

Run `scripts/test --quick` once first. The real trainer runs on four local workers, with the default limits.

Each trial has a random victim, and counts if `status` names that worker alone. Ten healthy runs must raise
no alarm.
"""

import contextlib
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from benchmarks.bench import bench
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor.supervisor import Supervisor
from tests.support.cli import Podctl, wait_for
from tests.support.corpus import write_small_recipe

WORKERS, TRIALS = 4, 10
SECONDS_TO_NOTICE = 60
SECONDS_TO_FORGET = 20  # Own time is a mean over 15 s of steps, so one trial would reach into the next.
SECONDS_OF_HEALTH = 10  # after the first moment at which a straggler could be named


def blamed(snapshot: Snapshot) -> tuple[int, ...]:
    return snapshot.stragglers if snapshot.culprit is None else (snapshot.culprit,)


@contextlib.contextmanager
def killed(trainer: psutil.Process) -> Iterator[None]:
    trainer.kill()
    yield


@contextlib.contextmanager
def frozen(trainer: psutil.Process) -> Iterator[None]:
    trainer.suspend()
    yield
    wait_for(lambda: not trainer.is_running())


@contextlib.contextmanager
def at_half_speed(trainer: psutil.Process) -> Iterator[None]:
    """It may run for 50 of every 100 ms, as under a CPU quota."""
    done = threading.Event()

    def throttle() -> None:
        while not done.wait(0.05):
            trainer.suspend()
            time.sleep(0.05)
            trainer.resume()

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def first(supervisor: Supervisor, condition: Callable[[Snapshot], object], seconds: float) -> Snapshot:
    """Or the last, if time runs out."""
    deadline = time.monotonic() + seconds
    while not condition(snapshot := supervisor.update()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return snapshot


def launch(podctl: Podctl, name: str, seed: int = 0, saves_every: int = 100) -> None:
    settings = [f"--set=train={{steps: 1000000, seed: {seed}}}", f"--set=checkpoint.every={saves_every}"]
    recipe = write_small_recipe(podctl.folder)
    podctl("launch", recipe, "--pod", f"local:{WORKERS}", "--name", name, "--detach", *settings)


def trials(podctl: Podctl, fault: Callable) -> bool:
    rng, name, times, saved = random.Random(0), fault.__name__, [], 0
    is_fatal = fault is not at_half_speed
    launch(podctl, name, saves_every=10 if is_fatal else 100)

    def is_calm(now: Snapshot) -> bool:
        """With no new checkpoint, each restart would wait twice as long."""
        has_saved = not is_fatal or (now.checkpoint_step or 0) > saved
        return now.state == "running" and has_saved and not blamed(now)

    with podctl.supervisor(name) as supervisor:
        for _ in range(TRIALS):
            calm = first(supervisor, is_calm, 300)
            time.sleep(rng.uniform(0, 2))
            victim, began = rng.randrange(WORKERS), time.monotonic()
            with fault(psutil.Process(calm.workers[victim].pid)):
                now = first(supervisor, blamed, SECONDS_TO_NOTICE)
                if blamed(now) == (victim,):
                    times.append(time.monotonic() - began)
                else:
                    print(f"missed {victim}:", now.model_dump_json(exclude={"loss_curve"}), flush=True)
            if is_fatal:
                after = first(supervisor, lambda now, old=calm.restarts: now.restarts > old, 60)
                assert after.restart_causes[-1]["worker"] == victim, after.restart_causes[-1]
                saved = after.checkpoint_step
            else:
                time.sleep(SECONDS_TO_FORGET)
    podctl("stop", name, "--force")
    spread = f"median {statistics.median(times):.1f} s, slowest {max(times):.1f} s" if times else ""
    print(f"{name:14} named in {len(times)} of {TRIALS}  {spread}", flush=True)
    return len(times) == TRIALS


def healthy(podctl: Podctl) -> bool:
    def is_alarm(now: Snapshot) -> bool:
        return bool(blamed(now) or now.restarts or now.warnings or now.state not in ("starting", "running"))

    def can_tell(now: Snapshot) -> bool:
        return all(worker.own_seconds is not None for worker in now.workers)

    alarms = 0
    for seed in range(TRIALS):
        launch(podctl, name := f"healthy-{seed}", seed)
        with podctl.supervisor(name) as supervisor:
            now = first(supervisor, lambda now: is_alarm(now) or can_tell(now), 300)
            now = now if is_alarm(now) else first(supervisor, is_alarm, SECONDS_OF_HEALTH)
        if is_alarm(now) or not can_tell(now):
            alarms += 1
            print(now.model_dump_json(exclude={"loss_curve"}), flush=True)
        podctl("stop", name, "--force")
    print(f"healthy        alarms in {alarms} of {TRIALS}")
    return not alarms


if __name__ == "__main__":
    parts = [at_half_speed, killed, frozen, healthy]
    parts = [part for part in parts if part.__name__ in sys.argv] or parts
    with bench() as command:
        results = [healthy(command) if part is healthy else trials(command, part) for part in parts]
    sys.exit(not all(results))
