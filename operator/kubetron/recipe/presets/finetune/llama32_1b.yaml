extends: llama3_8b
spec:
  initFrom: {huggingface: meta-llama/Llama-3.2-1B}
none:
  parallelism: {tensor: 1}
variants: {}
