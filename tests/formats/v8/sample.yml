# checkpoints/sample was saved by this recipe. losses.json holds the unbroken run's later steps.
model: {dim: 4, layers: 1, heads: 1, kv_heads: 1, ffn_dim: 8}
data:
  sequence_length: 32
  lanes: 2
  shuffle_window: 8
  sources:
    - {files: /corpus/repo}
    - {files: /corpus/saved, weight: 0}
    - {files: /corpus/a.tsv, text: [note, text], quoting: none, on_error: skip}
    - {files: /corpus/table, where: "lang != 'sv' and p >= 0.7 and site == 'sv'"}
    - {files: /corpus/cr.txt.gz}
    - {files: /corpus/mixed, on_error: skip}
train: {steps: 80, batch_size: 4, precision: float32}
optimizer: {learning_rate: 1e-2, warmup_steps: 5}
checkpoint: {every: 40}
