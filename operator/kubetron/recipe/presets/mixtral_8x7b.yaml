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
      moe: {capacityFactor: 1, padToCapacity: true}
    parallelism: {tensor: 8, sequence: true, expert: 1}
    training: {gcEverySteps: 100}
    communication: {gradReduceInFp32: false}
