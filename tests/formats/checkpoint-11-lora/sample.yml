# checkpoints/sample was saved by this recipe.
model: {dim: 4, layers: 1, heads: 1, kv_heads: 1, ffn_dim: 8, tied_embeddings: true}
lora: {rank: 2}
data: {sequence_length: 32, lanes: 2, shuffle_window: 8, sources: [{files: /corpus/b.txt}]}
train: {steps: 40, batch_size: 4, precision: bfloat16}
optimizer: {learning_rate: 1e-2, warmup_steps: 5}
checkpoint: {every: 40}
