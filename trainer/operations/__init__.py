"""What `plan`, `bench`, `data`, `export`, `generate` and `eval` run, here or on workers."""
