"""The recipe's schema, and the code that builds a recipe from files, `--set` and `model.from`."""
