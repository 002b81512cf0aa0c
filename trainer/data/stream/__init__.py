"""From files to batches: deal them to lanes, filter, shuffle, tokenize, mix and pack."""
