"""The real TPU compiler, which is in an environment of its own."""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

from tests.support.cli import ROOT, provisioned
from tests.support.corpus import make_recipe

_PROGRAM = """
import json, sys
from trainer.planning.offline import keep_offline
keep_offline()
from trainer.planning.compiling import compile_step
from trainer.spec.estimates.workload import Workload
for line in sys.stdin:
    print(json.dumps(compile_step(Workload.from_json(json.loads(line)))))
"""


def small_tasks():
    """A recipe for each post-training task. Between them they have every option that published models add."""
    sizes = {"dim": 128, "heads": 2, "kv_heads": 1, "ffn_dim": 128, "attention": "pallas"}
    scorer = make_recipe(model=sizes).to_settings()["model"] | {"from": "run:/nowhere/1"}
    rl = {"reward_function": "a.py:f", "max_new_tokens": 40, "group_size": 2}
    keys = {
        "sft": {"model": sizes | {"qkv_bias": True, "rope_scaling": {"type": "llama3", "factor": 8}}},
        "dpo": {"model": sizes | {"qk_norm": True, "head_dim": 128}},
        "reward": {"model": sizes, "lora": {}},
        "ppo": {"model": sizes | {"parallel_block": True}, "rl": rl | {"reward_model": scorer, "updates": 2}},
        "grpo": {"model": sizes, "rl": rl, "lora": {}},
    }
    return [make_recipe(task=task, train={"batch_size": 8}, **own) for task, own in keys.items()]


def tpu_python():
    return provisioned("tpu/bin/python", "scripts/test --tpu-compiler")


@contextlib.contextmanager
def tpu_compiler():
    """One process for many workloads, since importing JAX takes as long as a small compile."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([tpu_python(), "-uc", _PROGRAM], cwd=ROOT, stderr=log, **pipes) as child,
    ):

        def compile_one(work):
            print(json.dumps(work.to_json()), file=child.stdin, flush=True)
            answer, said = child.stdout.readline(), Path(log.name).read_text()
            assert answer, said
            assert "involuntary full rematerialization" not in said.lower()
            return json.loads(answer)

        try:
            yield compile_one
        finally:
            child.kill()
