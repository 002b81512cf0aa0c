# The input of loop.py. Any keys of `data` will do, such as `sources: [{hf: allenai/c4, config: en}]`.
tokenizer: bytes
data:
  sequence_length: 128
  sources: [{builtin: python-docs}]
train: {batch_size: 16}
