# Raise the score that a reward model gives. It needs a finished run of reward.yml named `reward`.
#
#   podctl launch --pod local ppo      scores with a function, and so needs no such run
#   podctl launch --pod POD ppo
extends: grpo.yml
task: ppo

rl:
  reward_function: null
  reward_model: {from: "run:reward"}
  group_size: 1
  max_new_tokens: 512
  updates: 2

data:
  sequence_length: 1024
  sources:
    - {hf: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
  held_out:
    sources:
      - {hf: HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}

train: {steps: 500}
optimizer: {learning_rate: 1e-6}

hardware:
  cpu:
    rl: {reward_model: null, group_size: 1}
    train: {batch_size: 32}
