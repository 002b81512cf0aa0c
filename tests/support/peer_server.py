"""Call the functions of the program in `sys.argv[1]` for `peer.py`. This runs in the peers' environment."""

import importlib.util
import json
import os
import sys

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints goes to the log, and not among the answers.
    spec = importlib.util.spec_from_file_location("peer_program", sys.argv[1])
    program = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(program)
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(getattr(program, function)(*arguments)), file=answers, flush=True)
