extends: common
spec:
  initFrom: {huggingface: Qwen/Qwen3-30B-A3B}
  parallelism: {tensor: 4, sequence: true, expert: 4, expertTensor: 1}
none:
  parallelism: {pipeline: 2}
