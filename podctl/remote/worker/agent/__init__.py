"""The agent, which answers the control node's calls."""
