extends: common
spec:
  initFrom: {huggingface: Qwen/Qwen3-8B}
none:
  parallelism: {tensor: 4}
