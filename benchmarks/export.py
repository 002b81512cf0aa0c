"""The peak memory of `podctl export`: `.venv/bin/python -m benchmarks export`.

It exports models of width 1,024 as bfloat16. The base is the command's peak resident memory for a tiny
model. The rest should follow the model's largest part, and not its depth. That part is the dense model's
embedding, and a layer of 9 experts in the other.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from podctl.deploy.environment import KEEP_FREED_MEMORY
from tests.support.buckets import BUCKET, Buckets
from tests.support.checkpoints import save_random_model

LAYERS, ROUNDS = 2, 3
WIDE = {"dim": 1024, "heads": 8, "kv_heads": 8}
MODELS = {
    "dense": WIDE | {"ffn_dim": 2816, "vocab_size": 16384},
    "experts": WIDE | {"ffn_dim": 512, "experts": 8, "shared_experts": 1},
}
# A child starts with its parent's peak, so a small process stands between.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def peak_mib(model: Path, *, to_bucket: bool = False) -> float:
    variables = {name: value for name, value in os.environ.items() if name not in KEEP_FREED_MEMORY}
    variables["PODCTL_HOME"] = str(model.parent / "home")

    def once() -> float:
        with Buckets() as store, tempfile.TemporaryDirectory(dir=model.parent) as folder:
            out = f"gs://{BUCKET}/out" if to_bucket else folder
            command = [sys.executable, "-m", "podctl", "export", model, out, "--dtype", "bfloat16"]
            emulated = variables | {"STORAGE_EMULATOR_HOST": store.url}
            return int(subprocess.check_output([sys.executable, "-c", _PEAK, *command], env=emulated)) / 1024

    return statistics.median(once() for _ in range(ROUNDS))


def largest_part_mib(sizes: dict[str, int]) -> float:
    """One layer or the embedding, in float32."""
    feed_forwards = sizes.get("experts", 1) + sizes.get("shared_experts", 0)
    layer = sizes["dim"] * (4 * sizes["dim"] + 3 * sizes["ffn_dim"] * feed_forwards)
    return 4 * max(layer, sizes["dim"] * sizes.get("vocab_size", 0)) / 2**20


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiny = save_random_model(Path(scratch, "tiny"))
        base, base_with_bucket = peak_mib(tiny), peak_mib(tiny, to_bucket=True)
        print(f"The process's base: {base:.0f} MiB, or {base_with_bucket:.0f} MiB with a bucket")
        for name, sizes in MODELS.items():
            shallow = peak_mib(save_random_model(Path(scratch, "few"), model=sizes | {"layers": LAYERS}))
            run = save_random_model(Path(scratch, "many"), model=sizes | {"layers": 10 * LAYERS})
            deep, part = peak_mib(run), largest_part_mib(sizes)
            print(f"{name}: {shallow:.0f} MiB with {LAYERS} layers, and {deep:.0f} MiB with {10 * LAYERS}")
            print(f"  {deep - base:.0f} MiB above the base; its largest part has {part:.0f} MiB")
            if name == "dense":
                above = peak_mib(run, to_bucket=True) - base_with_bucket
                print(f"  {above:.0f} MiB above the base, to a bucket")
            for folder in ("few", "many"):
                shutil.rmtree(Path(scratch, folder))
