"""Estimates of a step's FLOPs, traffic and memory, which need no compiler."""
