"""The real TPU compiler, which is in an environment of its own."""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

from tests.support.cli import ROOT, provisioned

_PROGRAM = """
import json, sys
from trainer.planning.topology import keep_offline
keep_offline()
from trainer.planning.compiling import compile_step
from trainer.spec.workload import Workload
for line in sys.stdin:
    print(json.dumps(compile_step(Workload.from_json(json.loads(line)))))
"""


def tpu_python():
    return provisioned("tpu/bin/python")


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
