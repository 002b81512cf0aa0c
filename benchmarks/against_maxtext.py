"""The train step's counts beside those of MaxText's: `python -m benchmarks against_maxtext`.

Each side has an environment of its own under `.tools`, with the same JAX. Both steps are traced and lowered
for the TPU, partitioned as `plan --no-compiler` does it, and counted by the same code. Nothing is executed.

MaxText has the settings of its own benchmarks (`maxtext_trillium_model_configs.py` and
`maxtext_v5e_model_configs.py` in its repository), with FSDP over the whole pod. Those list no Mixtral for a
v5e, which gets the v6e's dropless settings with a third of the rows. podctl has the same rows. It is
counted on MaxText's layout, with one microbatch, and also as `auto` lays it out. That may send more in order
to recompute less, so the time bound is given too: the longer of the arithmetic's time and the busiest link's.

MaxText's partitioned step sums gradients with an all-reduce and then slices them, and it gathers the experts
in float32 before it rounds them. A TPU compiler may make a reduce-scatter of the first and round before the
second, and each then sends half as much. So MaxText is also counted at its best, with every such saving made.
What it offloads to the host's memory is not counted as traffic.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from typing import Any, NamedTuple

from trainer.spec.accelerators import parse_accelerator
from trainer.spec.estimates.costs import model_flops
from trainer.spec.estimates.memory import estimate_memory
from trainer.spec.estimates.strategies import resolve
from trainer.spec.estimates.traffic import Collective, busiest_link_bytes
from trainer.spec.estimates.workload import Workload
from trainer.spec.parallelism.mesh import describe_mesh
from trainer.spec.recipe.step import Mesh, StepSpec

# What its train step and `trainer.spec` import. Its own extras each bring an accelerator's libraries.
THEIR_PACKAGES = """
maxtext==0.2.7 aqtp datasets drjax flax grain jinja2 ml-collections omegaconf optax orbax-checkpoint
pathwaysutils pillow pydantic qwix ruamel.yaml sentencepiece sympy tensorboardx tiktoken tokamax transformers
webencodings
""".split()  # noqa: SIM905
COMMON_SETTINGS = {
    "attention": "flash",
    "use_iota_embed": True,
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "dataset_type": "synthetic",
    "log_config": False,
}
_OFFLOADED = ("decoder_layer_input", "query_proj", "key_proj", "value_proj", "out_proj")
_BLOCKS = ("q", "q_dkv", "q_dq", "kv", "kv_compute", "kv_dkv", "kv_dkv_compute", "kv_dq")
THEIR_LLAMA = {
    "model_name": "llama3.1-8b",
    "remat_policy": "custom",
    "sa_use_fused_bwd_kernel": True,
    **dict.fromkeys(_OFFLOADED, "offload"),
    **{f"sa_block_{name}": 2048 for name in _BLOCKS},
}
THEIR_MIXTRAL = {
    "model_name": "mixtral-8x7b",
    "remat_policy": "full",
    "megablox": True,
    "sparse_matmul": True,
    **{f"sa_block_{name}": 2048 for name in _BLOCKS[:3]},
}
SIZES = {"dim": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "ffn_dim": 14336}
LLAMA, MIXTRAL = SIZES | {"vocab_size": 128_256}, SIZES | {"vocab_size": 32_000, "experts": 8}


class Case(NamedTuple):
    model: dict[str, int]
    tuned: dict[str, Any]
    accelerator: str
    rows_per_device: int
    length: int

    def workload(self, changes: dict[str, Any]) -> Workload:
        pod = parse_accelerator(self.accelerator)
        train = {"batch_size": self.rows_per_device * pod.devices, "precision": "bfloat16"}
        settings = {"model": self.model, "data": {"sequence_length": self.length}, "train": train}
        return Workload(StepSpec.model_validate(settings), self.model["vocab_size"], pod).changed(changes)

    def maxtext_settings(self) -> dict[str, Any]:
        rows = {"per_device_batch_size": self.rows_per_device, "max_target_length": self.length}
        return COMMON_SETTINGS | self.tuned | rows


CASES = {
    "Llama 3.1 8B, v5e-256": Case(LLAMA, THEIR_LLAMA, "v5e-256", 2, 8192),
    "Llama 3.1 8B, v6e-256": Case(LLAMA, THEIR_LLAMA, "v6e-256", 4, 8192),
    "Mixtral 8x7B, v5e-256": Case(MIXTRAL, THEIR_MIXTRAL, "v5e-256", 4, 4096),
    "Mixtral 8x7B, v6e-256": Case(MIXTRAL, THEIR_MIXTRAL, "v6e-256", 12, 4096),
}
LAYOUTS: dict[str, dict[str, Any]] = {"FSDP": {"mesh": Mesh(fsdp=-1), "train.accumulation": 1}, "`auto`": {}}
# A row has its title, podctl's count, the peer's name and count, and their unit.
TRAFFIC = ("Traffic", "traffic", "MaxText", "traffic", "GiB")
ROWS = {
    "FSDP": [TRAFFIC, ("Traffic", "traffic", "MaxText at best", "best traffic", "GiB")],
    "`auto`": [
        ("Performed over model FLOPs", "flops", "MaxText", "flops", "times"),
        TRAFFIC,
        ("Busiest link", "link", "MaxText at best", "best link", "GiB"),
        ("Time bound", "bound", "MaxText at best", "best bound", "s"),
    ],
}


def print_counts(traced: Any, mesh: Any, work: Workload) -> None:
    """Count either trainer's step. The `best` counts have every all-reduce and float32 transfer halved."""
    from tests.support.flops import step_flops
    from trainer.planning import hlo
    from trainer.planning.partitioner import lower_for_tpu, partition

    text = partition(lower_for_tpu(traced, mesh), mesh.size)
    traffic = hlo.traffic(text, work.mesh)
    best: Counter[Collective] = Counter()
    for (kind, axes), results, sent in hlo.transfers(text, work.mesh):
        halvings = (kind == "all-reduce") + (results[0].dtype == "f32")
        best[Collective("reduce-scatter" if kind == "all-reduce" else kind, axes)] += round(
            sent / 2**halvings
        )
    flops, pod = step_flops(traced, work), work.accelerator
    counts = {
        "flops": flops / model_flops(work),
        "collectives": {f"{kind} over {'+'.join(axes)}": size for (kind, axes), size in traffic.items()},
    }
    for prefix, sent in (("", traffic), ("best ", best)):
        link = busiest_link_bytes(work, sent)
        counts[f"{prefix}traffic"], counts[f"{prefix}link"] = sum(sent.values()) / 2**30, link / 2**30
        counts[f"{prefix}bound"] = max(flops / pod.peak_flops, link / pod.family.link_bytes_per_second)
    print(json.dumps(counts))


def print_own_counts(name: str, layout: str) -> None:
    from trainer.planning.partitioner import tpu_mesh
    from trainer.training.step import StepFunctions

    work = resolve(CASES[name].workload(LAYOUTS[layout]))
    mesh = tpu_mesh(work.accelerator.family, work.mesh)
    print_counts(StepFunctions(work.recipe, work.vocab_size, mesh).trace_train_step(), mesh, work)


def set_up() -> None:
    from tests.support.cli import ROOT, TOOLS, provisioned

    sys.path.insert(0, str(ROOT / "scripts"))
    from bootstrap import run, sync, uv

    python = str(provisioned("pythons/3.12").resolve())
    ours = sync(TOOLS / "newer-jax", "--no-default-groups", "--extra", "train", python=python)
    jax = subprocess.check_output([ours / "python", "-c", "import jax; print(jax.__version__)"], text=True)
    run(uv(), "venv", "--quiet", "--allow-existing", "--python", python, TOOLS / "maxtext")
    run(uv(), "pip", "install", "-q", "--python", TOOLS / "maxtext", f"jax=={jax.strip()}", *THEIR_PACKAGES)


def ask(environment: str, module: str, name: str, *more: str) -> dict[str, Any]:
    from tests.support.cli import ROOT, TOOLS

    # MaxText multiplies its rows by the number of devices that JAX has.
    devices = parse_accelerator(CASES[name].accelerator).devices
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "DECOUPLE_GCLOUD": "TRUE"}
    command = [TOOLS / environment / "bin/python", "-m", f"benchmarks.{module}", name, *more]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    from benchmarks.table import Section, record

    set_up()
    for name, case in CASES.items():
        theirs = ask("maxtext", "maxtext_peer", name)
        print(f"\n{name}\nMaxText sends {theirs['collectives']}")
        for layout, keys in LAYOUTS.items():
            ours, work = ask("newer-jax", "against_maxtext", name, layout), resolve(case.workload(keys))
            remat, microbatches = work.recipe.model.remat, work.recipe.train.accumulation
            share = estimate_memory(work).total / work.accelerator.usable_hbm_bytes
            print(f"podctl has {describe_mesh(work.mesh)}; remat {remat}; accumulation {microbatches}")
            print(f"It needs about {share:.0%} of the memory, and sends {ours['collectives']}")
            for what, key, peer, their_key, unit in ROWS[layout]:
                record(Section.MEMORY, f"{what}: {name}, {layout}", peer, ours[key], theirs[their_key], unit)


if __name__ == "__main__":
    if sys.argv[1:]:
        print_own_counts(*sys.argv[1:])
    else:
        main()
