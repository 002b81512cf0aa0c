"""The train step's collective bytes beside the analytic minimum: `python -m benchmarks collectives`.

XLA's CPU compiler compiles the bundled recipes, cut to a few layers, for eight devices. Nothing is executed.
It widens every bfloat16 collective to float32, so the step is compiled in float32, and both sides count that.

Float32 hides one cost of a bfloat16 run, which gathers the embedding in float32. The bytes are what one
device sends if each collective is a ring, counted in the compiled program with each loop's trip count. The
experts' further exchange rounds, which only uneven routing needs, are not counted.

The minimum gathers each weight once in each pass (the embedding only in the forward pass), and
reduce-scatters its gradient once. It sends each token to each chosen expert and back in every pass, including
the one that rematerialization adds.

The step's all-gathers equal the minimum, and its excess has two causes. First, the compiler sums the
gradients of the dense layers and the embedding with an all-reduce, which sends twice what a reduce-scatter
would. That is all of FSDP's excess and nearly half of the experts'. Gathering each weight explicitly would
force a reduce-scatter, but only the TPU compiler can tell what that costs in memory and overlap. Second, an
exchange round has room for 1.25 times an even share of the tokens, so that a second round is rare.
"""

import json
import os
import resource
import subprocess
import sys
from collections import Counter
from typing import Any

from benchmarks.table import Section, record
from trainer.spec.estimates.workload import StepWork
from trainer.spec.package import bundled_recipes
from trainer.spec.parallelism.mesh import mesh_shape
from trainer.spec.recipe.loader import read_recipe

DEVICES, VOCABULARY, MEMORY_CAP = 8, 49_152, 8 << 30
SETTINGS = ["model.layers=4", "train={batch_size: 32, precision: float32}", "data.lanes=1"]
CASES = {
    "FSDP 8": ("llama", "mesh={fsdp: 8}"),
    "experts 8": ("moe", "mesh={fsdp: 1, expert: 8}"),
    "experts 4, FSDP 2": ("moe", "mesh={fsdp: 2, expert: 4}"),
}
CONTROL = "control"
WARNING = "involuntary full rematerialization"


def work_of(case: str) -> StepWork:
    name, mesh = CASES[case]
    return StepWork(read_recipe(bundled_recipes()[name], [*SETTINGS, mesh]).resolve().recipe, VOCABULARY)


def minimum(work: StepWork) -> Counter[str]:
    """What one device must send, on rings, if no weight stays gathered from one pass to the next."""
    model, weights, mesh = work.recipe.model, work.weights, mesh_shape(work.recipe, DEVICES)
    sent: Counter[str] = Counter()

    def ring(kind: str, values: float, devices: int) -> None:
        sent[kind] += round(values * work.item_bytes * (devices - 1) / devices)

    multiplied = model.layers * (weights.sharded - weights.experts) + weights.table
    for values, gathers, devices in (
        (multiplied, 2, DEVICES),
        (weights.table, 1, DEVICES),  # The embedding's gradient does not depend on the embedding.
        (model.layers * weights.experts / mesh["expert"], 2, mesh["fsdp"]),
    ):
        ring("all-gather", gathers * values, devices)
        ring("reduce-scatter", values, devices)
    # With even routing, each choice goes to its expert and back, in each pass that the recipe's remat makes.
    passes = 3 if model.remat in ("attention", "full") else 2
    choices = work.tokens / DEVICES * model.experts_per_token
    ring("all-to-all", 2 * passes * model.layers * choices * model.dim, mesh["expert"])
    return +sent


def compiled_step(case: str) -> Any:
    import jax

    from trainer.sharding import build_mesh
    from trainer.training.step import StepFunctions

    recipe = work_of(case).recipe
    mesh = build_mesh(mesh_shape(recipe, DEVICES), jax.devices())
    return StepFunctions(recipe, VOCABULARY, mesh).compile_train_step()


def compiled_control() -> Any:
    """A change of sharding that XLA can only make through a whole copy, to show that its warning is seen."""
    import jax
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("a", "b", "c"))
    before, after = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([("a", "b")], [None, "c"]))
    reshard = jax.jit(lambda array: jax.lax.with_sharding_constraint(array + 1, after) * 2)
    return reshard.lower(jax.ShapeDtypeStruct((8, 8), np.float32, sharding=before)).compile()


def measure(case: str) -> tuple[Counter[str], int]:
    """The bytes by the kind of collective, and the warnings. XLA writes those straight to standard error."""
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES), "TF_CPP_MIN_LOG_LEVEL": "1"}
    command = [sys.executable, "-m", "benchmarks.collectives", case]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return Counter(json.loads(done.stdout)), done.stderr.lower().count(WARNING)


def main() -> None:
    assert measure(CONTROL)[1], f"XLA no longer warns of an {WARNING}, or not in those words"
    for case in CASES:
        (sent, warnings), least = measure(case), minimum(work_of(case))
        print(f"\n{case}: {warnings} warnings of an {WARNING}")
        for kind in sorted(sent | least):
            print(f"{kind:20} {sent[kind] / 2**20:6,.0f} MiB, and at least {least[kind] / 2**20:6,.0f}")
        what, totals = f"Traffic, {case}", (sent.total(), least.total())
        record(Section.MEMORY, what, "Analytic minimum", *(total / 2**20 for total in totals), "MiB")
        if warnings:
            sys.exit(f"error: the step has an {WARNING}. See it with: python -m {__spec__.name} '{case}'")


def print_traffic(case: str) -> None:
    from trainer.planning import hlo

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    compiled = compiled_control() if case == CONTROL else compiled_step(case)
    print(json.dumps(hlo.traffic(compiled.as_text())))


if __name__ == "__main__":
    if sys.argv[1:]:
        print_traffic(sys.argv[1])
    else:
        main()
