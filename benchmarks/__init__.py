"""Speed and memory, each beside a peer."""

import os

# uv installs no bytecode, so each timed process would compile its imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
