description: RETRO, a decoder that reads retrieved text
spec:
  resources: {nodes: 1, devicesPerNode: 2}
  model:
    family: retro
    layers: 6
    hiddenSize: 768
    ffnHiddenSize: 3072
    attentionHeads: 12
    vocabSize: 50257
    hiddenDropout: 0.1
    attentionDropout: 0.1
    retro:
      chunkSize: 64
      neighbors: 2
      encoderLayers: 4
      encoderCrossAttention: [3]
      decoderCrossAttention: [3, 5]
  training: {steps: 100000, globalBatchSize: 8, microBatchSize: 4, sequenceLength: 2048, precision: fp16}
  optimizer: {lr: 1.0e-4, beta2: 0.98, weightDecay: 0.01}
  schedule: {warmupSteps: 500, constantSteps: 50000}
  evaluation: {everySteps: 100, batches: 32}
  logging: {everySteps: 10}
  data: {split: [900, 50, 50]}
  checkpoint: {keepBest: 10}
