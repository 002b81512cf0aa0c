# Commit 9648203 saved checkpoints/sample by this recipe, and gave batches.sha256 and losses.json for what follows.
# A new run reads every source here otherwise, and the tokenizer too.
model: {dim: 4, layers: 1, heads: 1, kv_heads: 1, ffn_dim: 8}
tokenizer: /corpus/tokenizer.json
data:
  sequence_length: 2176   # at which max_segments has another default now
  lanes: 2
  shuffle_window: 8
  sources:
    - {files: /corpus/repo}
    - {files: /corpus/saved}
    - {files: /corpus/a.tsv, where: "note != ''"}
    - {files: /corpus/table, where: "lang != 'sv' and p >= 0.7 and site is null"}
    - {files: /corpus/cr.txt.gz, weight: 3}
    - {files: /corpus/mixed, on_error: skip}
  held_out: {fraction: 0.1, batches: 1}
train: {steps: 6, batch_size: 2, precision: float32}
optimizer: {learning_rate: 1e-2, warmup_steps: 2}
checkpoint: {every: 3}
