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
variants: {}
