description: Mixtral 8x7B
extends: llama3_8b
spec:
  resources: {nodes: 8}
  model:
    vocabSize: 32000
    rope: {base: 1000000}
    initStd: 0.02
    moe: {experts: 8, topK: 2, balancing: auxLoss, auxLossScale: 0.01}
  parallelism: {pipeline: 4, virtualPipeline: 8, context: 1, expert: 8}
  training: {sequenceLength: 4096}
variants:
  performance:
    model:
      moe: {capacityFactor: 1, padToCapacity: true, groupedGemm: true, permuteFusion: true}
    parallelism: {pipeline: 2, virtualPipeline: 4}
    training: {gcEverySteps: 100}
    communication: {gradReduceInFp32: false}
  fp8:
    model:
      moe: {groupedGemm: true, permuteFusion: true}
    parallelism: {pipeline: 2, virtualPipeline: 4}
    training: {precision: fp8, fp8: {scaling: tensorwise}, gcEverySteps: 100}
    communication: {gradReduceInFp32: false}
    megatron:
      transformer: {moe_router_fusion: true}
