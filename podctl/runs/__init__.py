"""Runs, from the control node: their records, how they are looked at, and the supervisor that owns them."""
