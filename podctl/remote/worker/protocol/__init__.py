"""The types that the control node and workers share: calls, and a runner's orders, state and verdict."""
