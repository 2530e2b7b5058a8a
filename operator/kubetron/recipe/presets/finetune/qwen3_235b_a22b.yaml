extends: qwen3_30b_a3b
spec:
  initFrom: {huggingface: Qwen/Qwen3-235B-A22B}
  resources: {nodes: 8}
lora:
  parallelism: {pipeline: 4}
none:
  resources: {nodes: 16}  # 8 leave no room for NCCL
  parallelism: {pipeline: 16}
