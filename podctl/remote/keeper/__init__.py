"""A pod's connection pool, which outlives a command, as OpenSSH's ControlPersist does."""
