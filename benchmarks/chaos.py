"""Faults at random moments, beside an unbroken run: `.venv/bin/python -m benchmarks.chaos [SEED [KIND ...]]`.

Run `scripts/test --quick` once first. Every new node has new addresses and empty disks, and installs anew.
It mounts small disks, so run it as root under `unshare --mount`. With kinds, it inflicts just those.

The trainer runs on four OpenSSH workers of a loopback Cloud TPU, and streams its data from a loopback Hub.
These faults must be repaired unattended: SIGKILL, SIGSTOP, SIGTERM, a kill during a save, a restarted SSH
server, a killed runner, a killed `watch`, preemption, a flipped bit in the newest checkpoint, and an
outage of the Hub. A launch of the same name from another control node, and another run's trainer, must be
refused. Full disks, and killing all runners with one's `state.json` emptied, leave the run `failed`. The
benchmark then removes the cause and calls `resume`.
"""

import collections
import contextlib
import random
import sys
import time
from pathlib import Path

from benchmarks.bench import bench
from benchmarks.chaos_faults import FURTHER_KINDS, FullChaos, HostsWithSmallDisks, small_disk
from tests.support.chaos import KINDS, saved_weights
from tests.support.cli import QUICK_COMPILE
from tests.support.cloud import ZONE, Cloud
from tests.support.corpus import SMALL_RECIPE, documents
from tests.support.hub import NAME, Hub
from tests.support.shards import encoded

FAULTS, WORKERS, STEPS_PER_FAULT = 50, 4, 24
MAX_SECONDS_OF_TRAINING, MAX_SECONDS_OF_STARTING = 4, 10


def inflict(chaos: FullChaos, kinds: list[str], rng: random.Random) -> None:
    began = time.monotonic()
    for number, kind in enumerate(kinds, 1):
        worker, is_training = rng.randrange(WORKERS), rng.random() < 2 / 3
        seconds = rng.uniform(0, MAX_SECONDS_OF_TRAINING if is_training else MAX_SECONDS_OF_STARTING)
        if kind == "kill_watch":  # It needs no victim on the pod, and so may come during a recovery.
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


def write_recipe(folder: Path, hub: Hub) -> Path:
    """Its files are small, so that the run asks the Hub for one every few steps."""
    files = {f"en/train-{number}.json.gz": encoded(".json.gz", documents(60, number)) for number in range(8)}
    hub.commit({**files, "en/validation-0.json.gz": files["en/train-0.json.gz"]})
    path = folder / "small.yml"
    path.write_text(SMALL_RECIPE.replace("files: corpus.jsonl", f"{{hf: {NAME}, config: en}}"))
    return path


def main(seed: int, kinds: list[str]) -> None:
    rng, every_kind = random.Random(seed), KINDS + FURTHER_KINDS
    kinds = kinds or rng.sample([every_kind[n % len(every_kind)] for n in range(FAULTS)], FAULTS)
    steps = STEPS_PER_FAULT * max(len(kinds), 5)
    with (
        bench() as podctl,
        small_disk(podctl.folder / "bucket") as storage,
        Hub() as hub,
        contextlib.closing(HostsWithSmallDisks(podctl)) as hosts,
        Cloud(podctl, hosts) as cloud,
    ):
        cloud.python, cloud.worker_variables = sys.executable, QUICK_COMPILE | {"HF_ENDPOINT": hub.url}
        podctl.variables["HF_ENDPOINT"], recipe = hub.url, write_recipe(podctl.folder, hub)
        podctl("pod", "create", "tpu", "--accelerator", f"v4-{8 * WORKERS}", "--zone", ZONE, "--spot")
        launch = ["launch", recipe, "--pod", "tpu", "--platform", "cpu", "--storage", storage]
        launch += ["--set", f"train.steps={steps}", "--set", "checkpoint.every=20"]
        podctl(*launch, "--name", "unbroken")
        podctl(*launch, "--name", "chaos", "--detach")
        chaos = FullChaos(podctl, cloud, "chaos", storage / "chaos", hub, recipe)
        try:
            inflict(chaos, kinds, rng)
            exit_status = chaos.watch.wait(1800)
        except BaseException:
            print(chaos.watch_log.read_text()[-4000:], podctl.attempt("logs", "chaos", "--errors"), sep="\n")
            raise
        broken, whole = podctl.status("chaos"), podctl.status("unbroken")
        set_aside, left = list(storage.glob("chaos/*.damaged*")), chaos.left_running()
        checks = {
            "finished": exit_status == 0 and broken["state"] == "succeeded",
            f"all {steps} losses are bit-identical": podctl.losses("chaos") == podctl.losses("unbroken"),
            "the weights are bit-identical": saved_weights(broken["checkpoint"])
            == saved_weights(whole["checkpoint"]),
            "each flipped bit, and nothing else, was set aside": len(set_aside) == kinds.count("flip_bit"),
            f"no process is left {left or ''}": not left,
            "one node and one request are left": len(cloud.nodes) == len(cloud.queued) == 1,
        }
        causes = (restart["cause"].partition(": ")[2][:40] for restart in broken["restart_causes"])
    print(
        f"Seed {seed}: {broken['restarts']} restarts",
        *(f"  {n} x {cause}" for cause, n in collections.Counter(causes).items()),
        f"{len(chaos.causes_of_failures)} resumes by hand",
        *(f"  {cause}" for cause in chaos.causes_of_failures),
        sep="\n",
    )
    for run in (whole, broken):
        print(f"{run['run']:9} {run['elapsed_seconds']:5.0f} s, goodput {run['goodput']:.0%}")
    for claim, is_true in checks.items():
        print(f"{'yes' if is_true else 'NO ':3} {claim}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0, sys.argv[2:])
