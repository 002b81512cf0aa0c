"""The real TPU compiler, which is in an environment of its own."""

import json
import subprocess
import sys

from tests.support.cli import ROOT, provisioned


def tpu_python():
    return provisioned("tpu/bin/python")


def compile_all(workloads):
    """In one process, since importing JAX takes as long as a small compile."""
    lines = "".join(json.dumps(work.to_json()) + "\n" for work in workloads)
    done = subprocess.run(
        [tpu_python(), "-c", _PROGRAM], input=lines, cwd=ROOT, capture_output=True, text=True
    )
    print(done.stderr, file=sys.stderr)
    assert done.returncode == 0
    assert "nvoluntary full rematerialization" not in done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


_PROGRAM = """
import json, sys
from trainer.planning.topology import keep_offline
keep_offline()
from trainer.planning.compiling import compile_step
from trainer.spec.workload import Workload
for line in sys.stdin:
    print(json.dumps(compile_step(Workload.from_json(json.loads(line)))))
"""
