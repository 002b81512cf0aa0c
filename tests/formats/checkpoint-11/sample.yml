# checkpoints/sample ran to step 24 with 30 steps and keep_every 12, and was then resumed with this recipe.
# losses.json holds the later steps of that resume.
model: {dim: 4, layers: 1, heads: 1, kv_heads: 1, ffn_dim: 8}
data: {sequence_length: 32, lanes: 2, shuffle_window: 8, sources: [{files: /corpus/b.txt}]}
train: {steps: 80, batch_size: 4, precision: float32}
optimizer: {learning_rate: 1e-2}
checkpoint: {every: 40, keep: 1, keep_every: 40}
