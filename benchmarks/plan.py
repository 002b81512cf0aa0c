"""Compile each bundled recipe for the accelerator that it names, and hold `--quick` against the compiler.

`.tools/tpu/bin/python -m benchmarks.plan`, after `scripts/test --tpu-compiler` has set that up.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time

from podctl import shipped

VARIATIONS = [
    "llama v3-8 model.preset=llama-1b train.batch_size=64 train.accumulation=2 model.remat=attention",
    "llama v4-32 model.preset=llama-13b train.batch_size=32 mesh.tensor=2 optimizer.name=adafactor",
    "llama v3-32 model.preset=llama-3b train.batch_size=4 data.sequence_length=32768 mesh.context=8",
    "llama v5p-8 model.preset=llama-3b train.batch_size=8 model.remat=none",
    "llama v6e-8 model.preset=llama-1b train.batch_size=2 data.sequence_length=32768 mesh.context=4",
    "moe v5e-16 model.experts=64 model.ffn_dim=1024 model.experts_per_token=6 model.shared_experts=2 "
    "model.layers=8 train.batch_size=32 mesh.expert=1",
    "moe v4-16 train.batch_size=32 model.remat=full",
]


def plan(home: str, *arguments: str) -> tuple[dict, float]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "podctl", "plan", *arguments, "--json"]
    done = subprocess.run(command, env=os.environ | {"PODCTL_HOME": home}, capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    return json.loads(done.stdout), time.perf_counter() - started


def main() -> None:
    cases = {recipe.stem: [recipe.stem] for recipe in sorted((shipped.PROJECT / "recipes").glob("*.yml"))}
    bundled = set(cases)
    for line in VARIATIONS:
        recipe, accelerator, *settings = line.split()
        options = [word for setting in ("data.lanes=1", *settings) for word in ("--set", setting)]
        cases[line] = [recipe, "--accelerator", accelerator, *options]
    missed = []
    with tempfile.TemporaryDirectory() as home:
        for name, arguments in cases.items():
            (compiled, seconds), (quick, instant) = plan(home, *arguments), plan(home, *arguments, "--quick")
            used, estimate = compiled["hbm_bytes_per_device"], quick["hbm_bytes_per_device"]
            traffic = [sum(one["collective_bytes_per_step"].values()) for one in (quick, compiled)]
            print(
                f"{name}\n  JAX {compiled['jax']}, {compiled['accelerator']}: fits {compiled['fits']}, "
                f"{used / 2**30:.2f} GiB ({used / compiled['hbm_limit_bytes']:.0%}) in {seconds:.0f} s; "
                f"estimate {estimate / 2**30:.2f} GiB ({estimate / used - 1:+.1%}) in {instant:.1f} s; "
                f"estimated traffic {traffic[0] / traffic[1]:.2f} of the compiled",
                flush=True,
            )
            if abs(estimate / used - 1) > 0.15 or (name in bundled and not compiled["fits"]):
                missed.append(name)
    print(f"Most host memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.1f} GiB")
    sys.exit(f"Missed: {missed}" if missed else 0)


if __name__ == "__main__":
    main()
