extends: common
spec:
  initFrom: {huggingface: deepseek-ai/DeepSeek-V3-Base}
  model:
    mtp: {layers: 0}
lora:
  resources: {nodes: 5}
  parallelism: {tensor: 8, sequence: true, pipeline: 5, pipelineLayout: Et*13|(t*12|)*3t*12L}
  optimizer: {distributed: false}
none:
  resources: {nodes: 64}  # NVIDIA's 5 cannot hold 64 x 8 ranks
  parallelism: {pipeline: 8, expert: 64, pipelineLayout: Et*6|(t*8|)*6t*7L}
