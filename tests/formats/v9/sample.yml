# checkpoints/sample was saved by this recipe. losses.json holds the unbroken run's later steps.
# Its parent read a.txt and b.txt, so b.txt has moved, and still skips what the parent had trained on.
model: {dim: 4, layers: 1, heads: 1, kv_heads: 1, ffn_dim: 8}
data:
  sequence_length: 32
  lanes: 2
  shuffle_window: 8
  sources:
    - {files: /corpus/b.txt, weight: 2}
    - {files: /corpus/c.txt, name: new}
  held_out: {fraction: 0.1, tokens: 100}
train: {steps: 80, batch_size: 4, precision: float32}
optimizer: {learning_rate: 1e-2, warmup_steps: 5, schedule: wsd, decay_steps: 20}
checkpoint: {every: 40, branch_from: ~/parent/30}
