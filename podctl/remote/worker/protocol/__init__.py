"""What both ends import: the agent's calls, the runners' messages, and a runner's state."""
