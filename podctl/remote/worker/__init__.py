"""The code that runs on workers.

It runs before any environment exists, so it uses only Python 3.8's standard library and relative imports.
"""
