description: Llama 3 70B
extends: llama3_8b
spec:
  resources: {nodes: 8}  # 4 leave no room for NCCL
  model: {layers: 80, hiddenSize: 8192, ffnHiddenSize: 28672, attentionHeads: 64, initStd: 0.008944}
  parallelism: {tensor: 4, sequence: true, pipeline: 4, virtualPipeline: 5, context: 2}
variants:
  performance:
    training: {gcEverySteps: 100}
    communication: {gradReduceInFp32: false, tensorOverlap: true, deferEmbeddingGrad: true, deferLimit: 22}
