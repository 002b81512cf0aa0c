# Train a reward model on the same pairs as dpo.yml, for ppo.yml to use.
#
#   podctl launch --pod local reward
#   podctl launch --pod POD reward --name reward
extends: dpo.yml
task: reward

optimizer: {learning_rate: 1e-5}

hardware:
  cpu:
    optimizer: {learning_rate: 1e-3}
