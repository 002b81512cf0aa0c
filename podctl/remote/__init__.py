"""Everything that acts on workers: SSH connections, commands, transfers, and podctl's agent."""
