description: Llama 3 70B
extends: llama3_8b
spec:
  resources: {nodes: 8}  # 4 leave no room for NCCL
  model: {layers: 80, hiddenSize: 8192, ffnHiddenSize: 28672, attentionHeads: 64, initStd: 0.008944}
  parallelism: {tensor: 4, sequence: true, pipeline: 4, virtualPipeline: 5, context: 2}
variants:
  performance:
    training: {gcEverySteps: 100}
    communication:
      gradReduceInFp32: false
      deferEmbeddingGrad: true
      deferLimit: 22
      tensorOverlap: true
      tensorOverlapTuning:
        - {product: qkv_dgrad, multiprocessors: 4}
        - {product: qkv_wgrad, multiprocessors: 24}
        - {product: fc1_dgrad, multiprocessors: 2}
        - {product: fc1_wgrad, multiprocessors: 4}
        - {product: proj_fprop, multiprocessors: 24}
        - {product: fc2_fprop, multiprocessors: 16}
  fp8:
    resources: {nodes: 8}
    parallelism: {context: 1, pipeline: 8, virtualPipeline: 6, pipelineLayout: "Et|(t|)*13(t*2|)*33L"}
    training: {precision: fp8, fp8: {scaling: tensorwise}, gcEverySteps: 100}
    communication:
      gradReduceInFp32: false
      tensorOverlap: true
      tensorOverlapTuning:
        - {product: qkv_dgrad, multiprocessors: 4}
        - {product: qkv_wgrad, multiprocessors: 24}
        - {product: fc1_dgrad, multiprocessors: 2}
        - {product: fc1_wgrad, multiprocessors: 4}
        - {product: proj_fprop, multiprocessors: 0}
        - {product: fc2_fprop, multiprocessors: 0}
