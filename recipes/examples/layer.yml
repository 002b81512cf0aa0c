# The Llama recipe with the layer in layer.py.
#
#   podctl launch --pod local recipes/examples/layer.yml
#   podctl sweep --pod local recipes/examples/layer.yml --grid model.options.gated=false,true
extends: llama

model:
  layer: layer.py:Layer
  options: {gated: true}
