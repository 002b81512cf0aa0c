"""Compile a recipe's real train step for a TPU v3, with no TPU, and print what it needs on each device.

    uv run --isolated --extra tpu python -m benchmarks.tpu_compile RECIPE TOPOLOGY [KEY=VALUE ...]

The topology 8x8 is a v3-128, 4x4 a v3-32 and 2x2 a v3-8.
The compiler itself refuses a step that does not fit.
"""

import os
import re
import resource
import sys
import time
from collections import Counter
from pathlib import Path

# Before JAX is imported. Without the first, libtpu asks the cloud's metadata server what it is running on.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
    TPU_LOG_DIR="disabled",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_ACCELERATOR_TYPE="v4-8",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)

import jax
from jax.experimental import topologies

from trainer.data.storage import Storage
from trainer.data.tokenizer import load_tokenizer
from trainer.sharding import build_mesh
from trainer.spec.layout import describe_mesh, mesh_shape
from trainer.spec.loader import read_recipe
from trainer.step import Program

V3_HBM_BYTES = 16 << 30


def main(recipe_path: str, topology: str, *overrides: str) -> None:
    devices = topologies.get_topology_desc(f"v3:{topology}", "tpu").devices
    recipe = read_recipe(Path(recipe_path), overrides).resolve(["tpu", "v3", f"v3-{len(devices)}"]).recipe
    shape = mesh_shape(recipe, len(devices))
    vocab_size = load_tokenizer(recipe.tokenizer, Storage()).vocab_size
    program = Program(recipe, vocab_size, build_mesh(shape, devices))
    started = time.perf_counter()
    compiled = program.compile_train_step()
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    memory = compiled.memory_analysis()
    total = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    collectives = re.findall(
        r" (all-gather|all-reduce|reduce-scatter|all-to-all)\(", compiled.as_text() or ""
    )
    print(
        f"jax {jax.__version__}, v3-{len(devices)}, {program.parameters:,} parameters, {describe_mesh(shape)}"
    )
    print(f"state and batch  {memory.argument_size_in_bytes / 2**30:.2f} GiB")
    print(f"temporaries      {memory.temp_size_in_bytes / 2**30:.2f} GiB")
    print(f"share of HBM     {total / V3_HBM_BYTES:.0%}")
    print(f"collectives      {dict(Counter(collectives))}")
    print(f"compiled in {seconds:.0f} s with {peak / 2**20:.1f} GiB of host memory")


if __name__ == "__main__":
    main(*sys.argv[1:])
