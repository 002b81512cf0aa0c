# Align a chat model with pairs of a chosen and a rejected answer, and no reward model.
#
#   podctl launch --pod local dpo
#   podctl launch --pod POD dpo --set model.from=run:sft
extends: sft.yml
task: dpo

model: {from: Qwen/Qwen2.5-1.5B-Instruct}
dpo: {beta: 0.1}

data:
  sequence_length: 1024
  sources:
    - {hf: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
  held_out:
    sources:
      - {hf: HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}

train: {steps: 250}
optimizer: {learning_rate: 1e-6, max_warmup_steps: 25}

hardware:
  cpu:
    data:
      sequence_length: 64
      sources: [{builtin: python-docs, transform: "toy.py:pairs"}]
    train: {steps: 30}
    optimizer: {learning_rate: 3e-4, max_warmup_steps: 5}
