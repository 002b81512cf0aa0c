"""Runs as the control node sees them: their records, their monitoring and their supervisor."""
