# Pre-train a PaLM 8B on C4.
# The preset has attention beside the feed-forward (`parallel_block`), one key head for all queries
# (`kv_heads: 1`), and one matrix for embedding and scoring (`tied_embeddings`).
#
#   podctl plan palm                    does it fit?
#   podctl launch --pod local palm      rehearse on this machine
extends: llama.yml

model: {preset: palm-8b}

hardware:
  cpu:
    model: {preset: palm-tiny}
