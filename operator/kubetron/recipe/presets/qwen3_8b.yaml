description: Qwen3 8B
spec:
  resources: {nodes: 1, devicesPerNode: 8}
  model:
    layers: 36
    hiddenSize: 4096
    ffnHiddenSize: 12288
    attentionHeads: 32
    kvHeads: 8
    headDim: 128
    vocabSize: 151936
    qkNorm: true
    normEpsilon: 1.0e-6
    rope: {base: 1000000}
  parallelism: {tensor: 4}
  training: {steps: 300000, globalBatchSize: 32, microBatchSize: 2, sequenceLength: 4096}
  optimizer: {lr: 3.0e-4, epsilon: 1.0e-5}
  schedule: {warmupSteps: 500}
  communication: {overlapGradReduce: true, overlapParamGather: true}
  evaluation: {everySteps: 500, batches: 32, testBatches: 32}
  logging: {everySteps: 10}
  data:
    tokenizer: {type: huggingface, path: Qwen/Qwen3-8B}
  checkpoint: {keepBest: 10}
variants:
  performance:
    parallelism: {tensor: 2, sequence: true}
    training: {gcEverySteps: 100}
    communication: {gradReduceInFp32: false, tensorOverlap: true}
  fp8:
    parallelism: {tensor: 2, sequence: true}
    training: {precision: fp8, fp8: {scaling: tensorwise}, gcEverySteps: 100}
    communication: {gradReduceInFp32: false, tensorOverlap: true}
