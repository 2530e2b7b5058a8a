description: Llama 3.2 1B
extends: llama31_8b
spec:
  resources: {nodes: 1}
  model:
    layers: 16
    hiddenSize: 2048
    ffnHiddenSize: 8192
    tiedEmbeddings: true
    rope: {scaling: {factor: 32}}
  parallelism: {context: 1}
variants:
  performance:
    training:
      microBatchSize: 4
      gcEverySteps: 100
    communication: {gradReduceInFp32: false}
  fp8:
    training:
      precision: fp8
      fp8: {scaling: tensorwise}
      microBatchSize: 4
      gcEverySteps: 100
    communication: {gradReduceInFp32: false}
