"""Runs on workers, before any environment exists: standard library only, Python 3.8, relative imports."""
