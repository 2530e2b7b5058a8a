description: Llama 3.1 8B
extends: llama3_8b
spec:
  model:
    rope: {scaling: {type: llama3, factor: 8}}
    initStd: 0.02
variants:
  performance:
    communication:
      alignParamGather: true
      # These wait for a recipe whose layout allows them.
      tensorOverlap: true
      deferEmbeddingGrad: true
      deferLimit: 50
