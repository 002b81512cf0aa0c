"""The recipe: its schema, and how files, `--set` and `model.from` make one."""
