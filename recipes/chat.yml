# From nothing to a chat model: pre-training, SFT and DPO, then benchmark scores and an export.
#
#   podctl launch --pod local chat --name toy      a tiny model that learns to shout, in a few minutes
#   podctl launch --pod POD chat --name chat       three runs, which the pod takes in turn
#   podctl resume chat                             from the first stage that has not finished
accelerator: v3-32   # for `podctl plan`, unless you name another

model: {dim: 1024, layers: 16, heads: 16, kv_heads: 4, ffn_dim: 2816, tied_embeddings: true}
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct   # Apache-2.0 and ungated, and it has a chat template

data:
  sequence_length: 2048
  sources:
    - {name: web, hf: HuggingFaceFW/fineweb-edu, config: sample-10BT}
  held_out: {fraction: 0.01, tokens: 500000, every: 1000}

train: {steps: 18000, batch_size: 256}
optimizer: {learning_rate: 1e-3, max_warmup_steps: 500, schedule: wsd, final_fraction: 0}
checkpoint: {every: 1000, every_minutes: 30}

stages:
  - name: pretrain
  - name: sft
    set:
      task: sft
      data:
        epochs: 1
        sources: [{name: chats, hf: HuggingFaceH4/ultrachat_200k, split: train_sft}]
      train: {steps: 1000, batch_size: 128}
      optimizer: {learning_rate: 1e-4, max_warmup_steps: 100, weight_decay: 0}
  - name: dpo
    set:
      task: dpo
      data:
        sequence_length: 1024
        epochs: 1
        sources: [{name: pairs, hf: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}]
      train: {steps: 250, batch_size: 128}
      optimizer: {learning_rate: 1e-6, max_warmup_steps: 25, weight_decay: 0}
    eval: [arc_easy, hellaswag, piqa]
    export: true

hardware:
  # The task in toy.py, scored by tasks/shout.yaml. Needs no network and no account.
  cpu:
    model: {dim: 128, layers: 2, heads: 4, kv_heads: 2, ffn_dim: 352}
    tokenizer: bytes
    data:
      sequence_length: 128
      lanes: 4
      sources: [{name: docs, builtin: python-docs}]
      held_out: {fraction: 0.1, tokens: 4096, every: 100}
    train: {steps: 100, batch_size: 8, precision: float32}
    optimizer: {learning_rate: 3e-3, max_warmup_steps: 10}
    checkpoint: {every: 100}
    stages:
      - name: pretrain
      - name: sft
        set:
          task: sft
          data.sources: [{name: chats, builtin: python-docs, transform: "toy.py:chats"}]
          train.steps: 150
      - name: dpo
        set:
          task: dpo
          data: {sequence_length: 64, sources: [{name: pairs, builtin: python-docs, transform: "toy.py:pairs"}]}
          train.steps: 30
          optimizer: {learning_rate: 3e-4, max_warmup_steps: 5}
        eval: {tasks: shout, include_path: tasks, chat: true}
        export: true
