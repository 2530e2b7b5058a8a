description: BERT base
spec:
  resources: {nodes: 1, devicesPerNode: 8}
  model:
    family: bert
    layers: 12
    hiddenSize: 768
    ffnHiddenSize: 3072
    attentionHeads: 12
    vocabSize: 30522
    hiddenDropout: 0.1
    attentionDropout: 0.1
    bert: {style: megatron, maxPositions: 512}
  training: {steps: 1168251, globalBatchSize: 32, microBatchSize: 2, sequenceLength: 512}
  optimizer: {lr: 1.0e-4, epsilon: 1.0e-5}
  schedule: {warmupSteps: 500}
  evaluation: {everySteps: 2000, batches: 32, testBatches: 32}
  logging: {everySteps: 10}
  checkpoint: {keepBest: 10}
