# Pre-train a Llama 7B on C4: 50,000 steps of about two million tokens each.
# podctl fits the mesh, remat and accumulation to the pod: a v3-128, or 16 or more chips of v4, v5e or v6e.
#
#   podctl launch --pod local llama      rehearse on this machine, with the `cpu` section below
#   podctl launch --pod POD llama        the real thing; checkpoints go to the pod's storage
task: pretrain
accelerator: v3-128   # for `podctl plan`, unless you name another

model: {preset: llama-7b}
tokenizer: HuggingFaceTB/SmolLM2-135M   # Apache-2.0 and ungated; only its tokenizer is fetched

data:
  sequence_length: 2048
  lanes: 64
  sources:
    - {hf: allenai/c4, config: en, split: train}
  held_out:
    sources:
      - {hf: allenai/c4, config: en, split: validation}
    every: 500
    batches: 4

train: {steps: 50000, batch_size: 1024, precision: bfloat16}
optimizer: {name: adamw, learning_rate: 3e-4, max_warmup_steps: 1000, weight_decay: 0.1, clip_norm: 1.0}
mesh: auto
checkpoint: {every: 500, every_minutes: 30, keep: 3}

hardware:
  # Needs no network and no account.
  cpu:
    model: {preset: llama-tiny}
    tokenizer: bytes
    data:
      sequence_length: 256
      lanes: 4
      epochs: null
      sources: [{builtin: python-docs}]
      held_out: {sources: null, fraction: 0.05, every: 100, batches: 8}
    train: {steps: 200, batch_size: 16, precision: float32}   # most CPUs only emulate bfloat16
    optimizer: {learning_rate: 3e-3, max_warmup_steps: 20}
    checkpoint: {dir: null, every: 100}
