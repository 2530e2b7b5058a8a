description: Llama 3.1 405B
extends: llama31_8b
spec:
  resources: {nodes: 64}
  model: {layers: 126, hiddenSize: 16384, ffnHiddenSize: 53248, attentionHeads: 128}
  parallelism: {tensor: 8, sequence: true, pipeline: 8, virtualPipeline: 2, context: 4}
variants:
  performance:
    parallelism: {context: 2, virtualPipeline: 8}
    training: {gcEverySteps: 100}
    communication:
      gradReduceInFp32: false
      deferEmbeddingGrad: true
      deferLimit: 50
      tensorOverlap: true
      tensorOverlapTuning:
        - {product: qkv_dgrad, multiprocessors: 2}
        - {product: qkv_wgrad, multiprocessors: 24}
        - {product: fc1_dgrad, multiprocessors: 2}
        - {product: fc1_wgrad, multiprocessors: 2}
        - {product: proj_fprop, multiprocessors: 24}
        - {product: fc2_fprop, multiprocessors: 8}
  fp8:
    parallelism: {context: 2, pipeline: 16, virtualPipeline: 4}
    training: {precision: fp8, fp8: {scaling: tensorwise}, gcEverySteps: 100}
    communication:
      gradReduceInFp32: false
      tensorOverlap: true
      tensorOverlapTuning:
        - {product: qkv_dgrad, multiprocessors: 2}
        - {product: qkv_wgrad, multiprocessors: 24}
        - {product: fc1_dgrad, multiprocessors: 2}
        - {product: fc1_wgrad, multiprocessors: 2}
        - {product: proj_fprop, multiprocessors: 0}
        - {product: fc2_fprop, multiprocessors: 0}
