extends: llama3_8b
spec:
  initFrom: {huggingface: meta-llama/Meta-Llama-3-70B}
  parallelism: {tensor: 8}
lora:
  peft: {rank: 16, alpha: 32}
none:
  resources: {nodes: 4}
  parallelism: {pipeline: 4}
variants:
  performance:
    spec:
      parallelism: {sequence: true, pipeline: 4, virtualPipeline: 5}
    lora:
      parallelism: {tensor: 2}
    none:
      parallelism: {tensor: 4}
      communication: {tensorOverlap: true, deferEmbeddingGrad: true, deferLimit: 22}
