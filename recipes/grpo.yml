# Raise a reward that a function can check: here, whether the answer to a word problem is right.
#
#   podctl launch --pod local grpo
#   podctl launch --pod POD grpo
extends: sft.yml
task: grpo

model: {from: Qwen/Qwen2.5-1.5B-Instruct}
rl: {reward_function: "rewards.py:is_right", group_size: 8, max_new_tokens: 384, kl_weight: 0.04}

data:
  sequence_length: 640
  epochs: null
  sources:
    - {hf: openai/gsm8k, config: main, split: train, transform: "rewards.py:from_gsm8k"}
  held_out:
    sources:
      - {hf: openai/gsm8k, config: main, split: test, transform: "rewards.py:from_gsm8k"}
    every: 20

train: {steps: 200}
optimizer: {learning_rate: 2e-6, max_warmup_steps: 10}

hardware:
  cpu:
    rl: {reward_function: "toy.py:loudness", group_size: 4, max_new_tokens: 10}
    data:
      sequence_length: 42
      sources: [{builtin: python-docs, transform: "toy.py:prompts"}]
    train: {steps: 30}
    optimizer: {learning_rate: 1e-3, max_warmup_steps: 3}
