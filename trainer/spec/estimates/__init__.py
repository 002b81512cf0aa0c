"""A step's FLOPs, traffic and memory, without the compiler."""
