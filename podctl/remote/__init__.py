"""Acting on workers: connections, fan-out, and the agent at the other end."""
