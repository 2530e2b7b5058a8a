extends: common
spec:
  initFrom: {huggingface: mistralai/Mixtral-8x7B-v0.1}
  parallelism: {expert: 8}
none:
  resources: {nodes: 4}  # NVIDIA's 1 cannot hold 8 x 4 ranks
  parallelism: {pipeline: 4, virtualPipeline: 8}
