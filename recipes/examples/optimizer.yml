# The Llama recipe with the optimizer in optimizer.py.
#
#   podctl launch --pod local recipes/examples/optimizer.yml
#   podctl sweep --pod local recipes/examples/optimizer.yml --grid optimizer.options.cautious=false,true
extends: llama

optimizer:
  factory: optimizer.py:adamw
  options: {cautious: true}
