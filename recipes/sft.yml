# Teach a published model to chat: one pass over conversations, with the loss on the answers only.
#
#   podctl data preview sft                 the rows, with the trained tokens marked
#   podctl launch --pod local sft           rehearse on this machine, with the `cpu` section below
#   podctl launch --pod POD sft --name sft
task: sft
accelerator: v3-32   # for `podctl plan`, unless you name another

model: {from: Qwen/Qwen2.5-1.5B}   # Apache-2.0 and ungated. Its tokenizer has a chat template.

data:
  sequence_length: 2048
  epochs: 1
  sources:
    - {hf: HuggingFaceH4/ultrachat_200k, split: train_sft}
  held_out:
    sources:
      - {hf: HuggingFaceH4/ultrachat_200k, split: test_sft}
    every: 100

train: {steps: 1000, batch_size: 128}
optimizer: {learning_rate: 2e-5, weight_decay: 0}
checkpoint: {every: 100, every_minutes: 30}

hardware:
  # A tiny model from nothing, on the task in toy.py. Needs no network and no account.
  cpu:
    model: {from: null, preset: llama-tiny}
    data:
      sequence_length: 128
      lanes: 4
      epochs: null
      sources: [{builtin: python-docs, transform: "toy.py:chats"}]
      held_out: {sources: null, fraction: 0.1, every: 100, batches: 2}
    train: {steps: 150, batch_size: 8, precision: float32}
    optimizer: {learning_rate: 3e-3, max_warmup_steps: 10}
