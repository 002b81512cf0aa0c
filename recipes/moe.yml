# Pre-train a mixture of 8 experts on C4: 7 billion parameters, of which a token uses 2 billion.
#
#   podctl plan moe                    does it fit?
#   podctl launch --pod local moe      rehearse on this machine: each worker holds two of four experts
extends: llama.yml

model:
  preset: moe-8x1b
  experts_per_token: 2
  balance_loss: 0.01
  router_z_loss: 0.001

hardware:
  cpu:
    model: {preset: moe-tiny}
    data: {sequence_length: 128, held_out: {every: 50}}
    train: {steps: 100}
