"""The control node's end of the agents: start them, and call many at once."""
