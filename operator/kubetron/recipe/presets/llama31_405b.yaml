description: Llama 3.1 405B
extends: llama31_8b
spec:
  resources: {nodes: 64}
  model: {layers: 126, hiddenSize: 16384, ffnHiddenSize: 53248, attentionHeads: 128}
  parallelism: {tensor: 8, sequence: true, pipeline: 8, virtualPipeline: 2, context: 4}
variants:
  performance:
    training: {gcEverySteps: 100}
    communication: {gradReduceInFp32: false, tensorOverlap: true, deferEmbeddingGrad: true, deferLimit: 50}
