description: Llama 3.1 405B
spec:
  resources: {nodes: 64, devicesPerNode: 8}
  model:
    layers: 126
    hiddenSize: 16384
    ffnHiddenSize: 53248
    attentionHeads: 128
    kvHeads: 8
    vocabSize: 128256
    rope: {base: 500000, scaling: {type: llama3, factor: 8}}
  parallelism: {tensor: 8, sequence: true, pipeline: 8, virtualPipeline: 2, context: 4}
  training: {steps: 1168251, globalBatchSize: 512, sequenceLength: 8192}
  optimizer: {lr: 3.0e-4, epsilon: 1.0e-5}
  schedule: {warmupSteps: 2000}
  communication: {overlapGradReduce: true, overlapParamGather: true}
  evaluation: {everySteps: 2000, batches: 32}
  logging: {everySteps: 10}
