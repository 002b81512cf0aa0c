"""The commands. Each one imports its implementation lazily, so that `--help` stays fast."""
