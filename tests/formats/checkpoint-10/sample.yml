# checkpoints/sample was saved by this recipe. losses.json holds the unbroken run's later steps.
model:
  {preset: gemma3-tiny, dim: 4, heads: 1, kv_heads: 1, head_dim: 4, ffn_dim: 8, sliding_window: 4,
   layer: "/code/own.py:Layer", options: {start: 0.5}}
train:
  {steps: 80, batch_size: 4, precision: float32, z_loss: 1e-3, skip_spikes: {deviations: 1.5, window: 16},
   loss: "/code/own.py:loss", options: {weight: 0.01}}
optimizer: {name: muon, learning_rate: 1e-2, warmup_steps: 5}
data: {sequence_length: 32, lanes: 2, shuffle_window: 8, sources: [{files: /corpus/b.txt}]}
checkpoint: {every: 40}
