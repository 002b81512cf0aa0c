"""Commands: parse, call, render. Each imports its work lazily, so that `--help` stays fast."""
