"""Thirty faults at random moments, beside an unbroken run: `.venv/bin/python -m benchmarks.chaos [SEED]`.

Run `scripts/test --quick` once first. Every new node has new addresses and empty disks, and installs anew.
"""

import collections
import contextlib
import random
import sys
import time

from benchmarks.bench import bench
from tests.support.chaos import KINDS, Chaos, saved_weights
from tests.support.cli import QUICK_COMPILE
from tests.support.cloud import ZONE, Cloud
from tests.support.corpus import write_small_recipe
from tests.support.openssh import Hosts

FAULTS, WORKERS, STEPS = 30, 4, 700
MOST_SECONDS_OF_TRAINING, MOST_SECONDS_OF_STARTING = 4, 10


def inflict(chaos: Chaos, chance: random.Random) -> None:
    kinds = [KINDS[number % len(KINDS)] for number in range(FAULTS)]
    chance.shuffle(kinds)
    began = time.monotonic()
    for number, kind in enumerate(kinds, 1):
        worker, is_training = chance.randrange(WORKERS), chance.random() < 2 / 3
        seconds = chance.uniform(0, MOST_SECONDS_OF_TRAINING if is_training else MOST_SECONDS_OF_STARTING)
        if (
            kind == "kill_watch"
        ):  # It needs no victim on the pod, and so may come in the middle of a recovery.
            time.sleep(seconds)
            moment = f"{seconds:.1f} s after the last fault"
        else:
            chaos.wait_for_trainers(training=is_training)
            time.sleep(seconds)
            latest = chaos.wait_for_trainers(training=False)[worker]["latest"]
            phase, step = (latest.get(name, {}).get(name) for name in ("phase", "step"))
            moment = f"{phase or 'starting'}, step {step or 0}"
        getattr(chaos, kind)(worker)
        print(
            f"{time.monotonic() - began:5.0f} s  {number:2}  {kind:17} worker {worker}  ({moment})",
            flush=True,
        )


def main(seed: int) -> None:
    with bench() as podctl, contextlib.closing(Hosts(podctl)) as hosts, Cloud(podctl, hosts) as cloud:
        cloud.python, cloud.worker_variables, storage = (
            sys.executable,
            QUICK_COMPILE,
            podctl.folder / "bucket",
        )
        podctl("pod", "create", "tpu", "--accelerator", f"v4-{8 * WORKERS}", "--zone", ZONE, "--spot")
        launch = [
            "launch",
            write_small_recipe(podctl.folder),
            "--pod",
            "tpu",
            "--platform",
            "cpu",
            "--storage",
            storage,
        ]
        launch += ["--set", f"train.steps={STEPS}", "--set", "checkpoint.every=20"]
        podctl(*launch, "--name", "unbroken")
        podctl(*launch, "--name", "chaos", "--detach")
        chaos = Chaos(podctl, cloud, "chaos", storage / "chaos")
        try:
            inflict(chaos, random.Random(seed))
            exit_status = chaos.watch.wait(1800)
        except BaseException:
            print(chaos.watch_log.read_text()[-4000:], podctl.attempt("logs", "chaos", "--errors"), sep="\n")
            raise
        broken, whole = podctl.status("chaos"), podctl.status("unbroken")
        checks = {
            "finished unattended": exit_status == 0 and broken["state"] == "succeeded",
            f"all {STEPS} losses are bit-identical": podctl.losses("chaos") == podctl.losses("unbroken"),
            "the weights are bit-identical": saved_weights(broken["checkpoint"])
            == saved_weights(whole["checkpoint"]),
            "no process is left": not chaos.left_running(),
            "one node and one request are left": len(cloud.nodes) == len(cloud.queued) == 1,
        }
        causes = (restart["cause"].partition(": ")[2][:40] for restart in broken["restart_causes"])
    print(
        f"Seed {seed}: {broken['restarts']} restarts",
        *(f"  {n} x {cause}" for cause, n in collections.Counter(causes).items()),
        sep="\n",
    )
    for run in (whole, broken):
        print(f"{run['run']:9} {run['elapsed_seconds']:5.0f} s, goodput {run['goodput']:.0%}")
    for claim, is_true in checks.items():
        print(f"{'yes' if is_true else 'NO ':3} {claim}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
