"""What both ends import: the agent's calls, and a runner's orders, state and verdict."""
