"""Run a shell line on workers, with no agent."""
