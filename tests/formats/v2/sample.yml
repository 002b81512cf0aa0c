# checkpoints/sample/40 was saved by this recipe. losses.json holds the unbroken run's later steps.
model: {dim: 4, layers: 1, heads: 2, kv_heads: 1, ffn_dim: 8}
data:
  sequence_length: 32
  lanes: 12
  shuffle_window: 8
  sources:
    - {files: /corpus/a, where: n > 2, keep_probability: 0.9, weight: {1: 3, 35: 4, 60: 1}}
    - {files: /corpus/b.txt, transform: "/corpus/own.py:cut"}
train: {steps: 80, batch_size: 12, precision: float32}
optimizer: {learning_rate: 1e-2, warmup_steps: 5}
checkpoint: {every: 40}
