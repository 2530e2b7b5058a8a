extends: llama3_70b
spec:
  initFrom: {huggingface: meta-llama/Llama-3.1-405B}
  parallelism: {sequence: true}  # without it, a sequence of full length does not fit in 80 GB
  training: {globalBatchSize: 6}
lora:
  resources: {nodes: 3}
  parallelism: {tensor: 4, pipeline: 6, virtualPipeline: 7}
none:
  resources: {nodes: 14}  # NVIDIA's 3 cannot hold 8 x 14 ranks
  parallelism: {pipeline: 14}
variants:
  performance:
    spec:
      training: {sequenceLength: 2048}
    lora:
      # NVIDIA's 3 nodes are no multiple of 4 x 4 ranks, and its batch of 6 cannot be interleaved over 4.
      resources: {nodes: 4}
      parallelism: {tensor: 4, virtualPipeline: 4}
    none:
      resources: {nodes: 16}  # 14 leave no room for NCCL
      parallelism: {tensor: 8, pipeline: 16, virtualPipeline: 1}
      training: {globalBatchSize: 6}
