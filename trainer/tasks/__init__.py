"""One subpackage for each `task` of a recipe, with what `common` holds for several.

`encoding.py` has its `ENCODING`: its batch's fields, and how records become those. It imports no JAX, so the
`data` commands start quickly. `loss.py` has its `OBJECTIVE`.
"""
