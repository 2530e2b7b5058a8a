description: Llama 3 8B
spec:
  resources: {nodes: 2, devicesPerNode: 8}  # NVIDIA's 1 leaves no room for NCCL
  model:
    layers: 32
    hiddenSize: 4096
    ffnHiddenSize: 14336
    attentionHeads: 32
    kvHeads: 8
    vocabSize: 128256
    rope: {base: 500000}
    initStd: 0.01
  parallelism: {context: 2}
  training: {steps: 1168251, globalBatchSize: 512, sequenceLength: 8192}
  optimizer: {lr: 3.0e-4, epsilon: 1.0e-5}
  schedule: {warmupSteps: 2000}
  communication: {overlapGradReduce: true, overlapParamGather: true}
  evaluation: {everySteps: 2000, batches: 32, testBatches: 50}
  logging: {everySteps: 10}
  checkpoint: {keepBest: 10}
variants:
  performance:
    training: {gcEverySteps: 100}
    communication: {gradReduceInFp32: false}
  fp8:
    parallelism: {context: 1, pipeline: 2, virtualPipeline: 6, pipelineLayout: "Et*2|(t*3|)*10L"}
    training: {precision: fp8, fp8: {scaling: tensorwise}, gcEverySteps: 100}
    communication: {gradReduceInFp32: false}
