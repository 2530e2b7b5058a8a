description: Qwen3 30B, with 3B active
extends: qwen3_8b
spec:
  model:
    layers: 48
    hiddenSize: 2048
    ffnHiddenSize: 6144
    kvHeads: 4
    moe: {experts: 128, topK: 8, ffnHiddenSize: 768, auxLossScale: 0.001, groupedGemm: true, permuteFusion: true}
  parallelism: {sequence: true, pipeline: 2, expert: 4, expertTensor: 1}
  training:
    recompute: {granularity: full, method: uniform, layers: 1}
  data:
    tokenizer: {path: Qwen/Qwen3-30B-A3B}
