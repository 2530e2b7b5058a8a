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
variants:
  performance:
    resources: {nodes: 4}
    parallelism: {tensor: 1, expert: 8}
    training:
      globalBatchSize: 1024
      recompute: {granularity: selective, modules: [layernorm, moe_act]}
      gcEverySteps: 100
    communication: {gradReduceInFp32: false}
  fp8:
    resources: {nodes: 4}
    parallelism: {tensor: 1, expert: 8}
    training:
      precision: fp8
      fp8: {scaling: tensorwise}
      globalBatchSize: 1024
      recompute: {granularity: selective, modules: [layernorm, moe_act]}
      gcEverySteps: 100
    communication: {gradReduceInFp32: false}
    megatron:
      transformer: {moe_router_fusion: true}
