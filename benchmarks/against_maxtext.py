"""Llama 2 7B's step beside MaxText's, compiled for CPU devices: `python -m benchmarks against_maxtext`.

Each side has an environment of its own under `.tools`, with the same JAX. Nothing is executed.

The step has 4 rows of 2,048 tokens in bfloat16, with FSDP over four devices and plain attention. Memory is
one device's arguments and temporaries. FLOPs are the matrix products of the traced step, counted in the
same way on both sides. podctl's excess is the logits, which it computes twice so that it never holds them
whole. The TPU compiler lays out and fuses differently, so this does not predict HBM use.
"""

import json
import os
import subprocess
import sys

from benchmarks.table import Section, record
from tests.support.cli import ROOT, TOOLS, provisioned

DEVICES, LENGTH, VOCABULARY = 4, 2048, 32_000
SIZES = {"dim": 4096, "layers": 32, "heads": 32, "kv_heads": 32, "ffn_dim": 11008}
THEIR_NAMES = ("emb_dim", "num_decoder_layers", "num_query_heads", "num_kv_heads", "mlp_dim")
THEIR_SETTINGS = {f"base_{name}": size for name, size in zip(THEIR_NAMES, SIZES.values(), strict=True)} | {
    "decoder_block": "llama2",
    "head_dim": 128,
    "vocab_size": VOCABULARY,
    "per_device_batch_size": 1,
    "max_target_length": LENGTH,
    "attention": "dot_product",
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "enable_dropout": False,
    "dataset_type": "synthetic",
    "log_config": False,
}
# What its train step imports. Its own extras each bring an accelerator's libraries.
THEIR_PACKAGES = """
maxtext==0.2.7 aqtp datasets drjax flax grain jinja2 ml-collections omegaconf optax orbax-checkpoint
pathwaysutils pillow pydantic qwix sentencepiece sympy tensorboardx tiktoken tokamax transformers
""".split()  # noqa: SIM905


def own_figures(remat: str) -> dict[str, int]:
    import jax

    from benchmarks.step_figures import figures_of
    from tests.support.corpus import make_recipe
    from trainer.sharding import build_mesh
    from trainer.training.step import StepFunctions

    recipe = make_recipe(
        model=SIZES | {"remat": remat, "attention": "reference"},
        data={"sequence_length": LENGTH, "lanes": 1},
        train={"batch_size": DEVICES, "precision": "bfloat16"},
    )
    mesh = build_mesh({"fsdp": DEVICES}, jax.devices())
    traced = StepFunctions(recipe, VOCABULARY, mesh).trace_train_step()
    with jax.set_mesh(mesh):
        return figures_of(traced, DEVICES)


def set_up() -> None:
    sys.path.insert(0, str(ROOT / "scripts"))
    from bootstrap import run, sync, uv

    python = str(provisioned("pythons/3.12").resolve())
    ours = sync(TOOLS / "newer-jax", "--no-default-groups", "--extra", "train", python=python)
    jax = subprocess.check_output([ours / "python", "-c", "import jax; print(jax.__version__)"], text=True)
    run(uv(), "venv", "--quiet", "--allow-existing", "--python", python, TOOLS / "maxtext")
    run(uv(), "pip", "install", "-q", "--python", TOOLS / "maxtext", f"jax=={jax.strip()}", *THEIR_PACKAGES)


def ask(environment: str, module: str, argument: str) -> dict[str, int]:
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES), "DECOUPLE_GCLOUD": "TRUE"}
    command = [TOOLS / environment / "bin/python", "-m", f"benchmarks.{module}", argument]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    set_up()
    for remat in ("full", "none"):
        ours = ask("newer-jax", "against_maxtext", remat)
        theirs = ask("maxtext", "maxtext_peer", json.dumps(THEIR_SETTINGS | {"remat_policy": remat}))
        for what, key, unit, size in (("FLOPs", "flops", "TFLOP", 1e12), ("Memory", "bytes", "GiB", 2**30)):
            record(
                Section.MEMORY,
                f"{what}, remat `{remat}`",
                "MaxText",
                ours[key] / size,
                theirs[key] / size,
                unit,
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(own_figures(sys.argv[1])))
    else:
        main()
