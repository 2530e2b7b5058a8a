description: DeepSeek-V2-Lite
spec:
  resources: {nodes: 1, devicesPerNode: 8}
  model:
    layers: 27
    hiddenSize: 2048
    ffnHiddenSize: 10944
    attentionHeads: 16
    headDim: 128
    vocabSize: 102400
    normEpsilon: 1.0e-6
    rope: {base: 10000, scaling: {type: yarn, factor: 40, mscale: 0.707}}
    initStd: 0.006
    mla: {kvRank: 512, ropeHeadDim: 64}
    moe:
      experts: 64
      topK: 6
      ffnHiddenSize: 1408
      sharedFfnHiddenSize: 2816
      denseLayers: 1
      preSoftmax: true
      routerInFp32: true
      balancing: seqAuxLoss
      auxLossScale: 0.001
      groupedGemm: true
      sharedExpertOverlap: true
  parallelism: {expert: 8}
  training: {steps: 1168251, globalBatchSize: 512, sequenceLength: 4096}
  optimizer: {lr: 3.0e-4, epsilon: 1.0e-5}
  schedule: {warmupSteps: 2000}
  communication: {overlapGradReduce: true, overlapParamGather: true}
  evaluation: {everySteps: 2000, batches: 32, testBatches: 50}
  logging: {everySteps: 10}
  checkpoint: {keepBest: 10}
variants:
  performance:
    model:
      moe: {permuteFusion: true}
    training:
      microBatchSize: 2
      gcEverySteps: 100
    communication: {gradReduceInFp32: false}
  fp8:
    model:
      moe: {permuteFusion: true}
    training:
      precision: fp8
      fp8: {scaling: tensorwise}
      microBatchSize: 2
      gcEverySteps: 100
    communication: {gradReduceInFp32: false}
    megatron:
      transformer: {moe_router_fusion: true}
