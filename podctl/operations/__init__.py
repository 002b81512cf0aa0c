"""Start the operations of `trainer.operations` for `export`, `generate`, `eval`, `data` and `bench`."""
