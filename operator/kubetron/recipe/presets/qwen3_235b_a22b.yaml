description: Qwen3 235B, with 22B active
extends: qwen3_30b_a3b
spec:
  resources: {nodes: 16}
  model:
    layers: 94
    hiddenSize: 4096
    ffnHiddenSize: 12288
    attentionHeads: 64
    moe: {ffnHiddenSize: 1536}
  parallelism: {pipeline: 16, context: 2, expert: 8}
  training:
    microBatchSize: 1
    recompute: {granularity: none}
  data:
    tokenizer: {path: Qwen/Qwen3-235B-A22B}
