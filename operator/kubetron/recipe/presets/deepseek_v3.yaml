description: DeepSeek-V3
extends: deepseek_v2_lite
spec:
  resources: {nodes: 128}
  model:
    layers: 61
    hiddenSize: 7168
    ffnHiddenSize: 18432
    attentionHeads: 128
    vocabSize: 129280
    rope: {scaling: {mscale: 1}}
    mla: {qRank: 1536}
    mtp: {layers: 1, lossScale: 0.1}
    moe:
      experts: 256
      topK: 8
      ffnHiddenSize: 2048
      sharedFfnHiddenSize: 2048
      denseLayers: 3
      score: sigmoid
      groups: 8
      groupTopK: 4
      topKScale: 2.5
      expertBias: true
      auxLossScale: 1.0e-4
      permuteFusion: true
  parallelism: {tensor: 2, sequence: true, pipeline: 16, expert: 64, expertTensor: 1}
  training:
    steps: 1000000
    globalBatchSize: 4096
    recompute: {granularity: selective, modules: [core_attn]}
    gcEverySteps: 5
  # NVIDIA's recipe names 0.1, and its scheduler then sets this.
  optimizer: {weightDecay: 0.033, precisionAware: true}
  communication: {gradReduceInFp32: false}
  evaluation: {testBatches: 32}
  checkpoint: {everySteps: 2000, keepBest: 0}
variants:
  performance:
    model:
      moe: {sharedExpertOverlap: false}
    parallelism: {pipeline: 8, virtualPipeline: 3, expert: 32, pipelineLayout: "Et*2|(t*2|)*7(t*3|)*15mL"}
    training:
      recompute: {granularity: selective, modules: [layernorm, moe_act, mla_up_proj]}
    communication: {expertOverlap: true}
  fp8:
    model:
      moe: {sharedExpertOverlap: false}
    parallelism: {pipeline: 8, virtualPipeline: 3, expert: 32, pipelineLayout: "Et*2|(t*2|)*7(t*3|)*15mL"}
    training:
      precision: fp8
      fp8: {scaling: tensorwise}
      globalBatchSize: 8192
      recompute: {granularity: selective, modules: [layernorm, moe_act, mla_up_proj]}
    communication: {expertOverlap: true}
    megatron:
      transformer: {moe_router_fusion: true}
