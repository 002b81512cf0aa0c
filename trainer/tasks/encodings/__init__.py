"""Turn records into the rows of a batch. No module here imports JAX, so the `data` commands start quickly.

A task names one of `documents`, `answers`, `pairs` and `prompts`, each of which defines its `ENCODING`.
"""
