"""Rewrite the comparisons in benchmarks/README.md: `.venv/bin/python -m benchmarks [PART ...]`."""

import os
import subprocess
import sys

from podctl.deploy.environment import trainer_variables
from tests.support.cli import ROOT

PARTS = {
    "training": [],
    "loop": [],
    "generation": [],
    "evaluation": [],
    "export": [],
    "relaunch": [],
    "queue": [],
    "muon": [],
    "commands": [],
    "fanout": ["--only", "exec", "push"],
    "uplink": [],
    "input": ["speed"],
    "chats": [],
    "hub_resume": [],
    "against_maxtext": [],
}

if unknown := set(sys.argv[1:]) - PARTS.keys():
    sys.exit(f"error: there is no part {min(unknown)}. The parts are {', '.join(PARTS)}.")
# The peers get the allocator's settings that a launch gives the trainer.
variables = os.environ | trainer_variables("cpu", 1, str(ROOT)) | {"JAX_PLATFORMS": "cpu"}
failed = [
    part
    for part in sys.argv[1:] or PARTS
    if subprocess.run(
        [sys.executable, "-m", f"benchmarks.{part}", *PARTS[part]], cwd=ROOT, env=variables
    ).returncode
]
sys.exit(f"error: {', '.join(failed)} failed." if failed else 0)
