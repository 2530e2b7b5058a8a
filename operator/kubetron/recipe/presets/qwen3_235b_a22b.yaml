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
variants:
  performance:
    resources: {nodes: 32}
    parallelism: {tensor: 2, context: 1, pipeline: 8, virtualPipeline: 4, expert: 16}
    training:
      globalBatchSize: 8192
      recompute: {granularity: selective, modules: [layernorm, moe_act]}
      gcEverySteps: 100
    communication: {gradReduceInFp32: false, expertOverlap: true}
  fp8:
    resources: {nodes: 32}
    parallelism: {tensor: 2, context: 1, pipeline: 8, virtualPipeline: 4, expert: 16}
    training:
      precision: fp8
      fp8: {scaling: tensorwise}
      globalBatchSize: 8192
      recompute: {granularity: selective, modules: [layernorm, moe_act]}
      gcEverySteps: 100
    communication: {gradReduceInFp32: false, expertOverlap: true}
    megatron:
      transformer: {moe_router_fusion: true}
