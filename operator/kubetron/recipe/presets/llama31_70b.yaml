description: Llama 3.1 70B
extends: llama31_8b
spec:
  resources: {nodes: 8}  # 4 leave no room for NCCL
  model: {layers: 80, hiddenSize: 8192, ffnHiddenSize: 28672, attentionHeads: 64}
  parallelism: {tensor: 4, sequence: true, pipeline: 4, virtualPipeline: 5, context: 2}
