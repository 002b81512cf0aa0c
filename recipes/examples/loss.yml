# The Llama recipe with the loss in loss.py.
#
#   podctl launch --pod local recipes/examples/loss.yml
#   podctl sweep --pod local recipes/examples/loss.yml --grid train.options.gamma=0,1,2
extends: llama

train:
  loss: loss.py:focal
  options: {gamma: 2}
