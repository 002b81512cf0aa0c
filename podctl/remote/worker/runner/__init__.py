"""The runner, which owns a run's process on one worker."""
