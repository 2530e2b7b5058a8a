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
      # These wait for a recipe whose layout allows them.
      tensorOverlap: true
      deferEmbeddingGrad: true
      deferLimit: 50
  fp8:
    parallelism: {context: 1, pipeline: 2, virtualPipeline: 6, pipelineLayout: "Et*2|(t*3|)*10L"}
    training: {precision: fp8, fp8: {scaling: tensorwise}, gcEverySteps: 100}
    communication: {gradReduceInFp32: false}
