"""Turn files into batches: shard them among the lanes, filter, shuffle, tokenize, mix and pack."""
