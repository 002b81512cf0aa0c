# Two hosts saved `saved` after 5 batches of this. next.json holds the inputs of the next three.
data: {sequence_length: 16, lanes: 2, shuffle_window: 8, sources: [{files: b.txt}]}
train: {batch_size: 2}
