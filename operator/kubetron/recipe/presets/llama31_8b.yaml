description: Llama 3.1 8B
extends: llama3_8b
spec:
  model:
    rope: {scaling: {type: llama3, factor: 8}}
    initStd: 0.02
variants:
  performance:
    training: {gcEverySteps: 100}
    communication:
      gradReduceInFp32: false
      alignParamGather: true
      # These two wait for a recipe that adds sequence parallelism or a pipeline.
      tensorOverlap: true
      deferEmbeddingGrad: true
      deferLimit: 50
