"""Commands: parse, call, print. Each imports its work lazily, so that `--help` stays fast."""
