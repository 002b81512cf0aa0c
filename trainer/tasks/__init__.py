"""Each `task` of a recipe is a module of that name, which defines its `OBJECTIVE`.

Its row in `trainer/spec/tasks.py` says what podctl must know without JAX, such as its encoding.
"""
