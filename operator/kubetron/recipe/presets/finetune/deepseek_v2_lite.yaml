extends: common
spec:
  initFrom: {huggingface: deepseek-ai/DeepSeek-V2-Lite}
lora:
  optimizer: {distributed: false}
none:
  parallelism: {tensor: 4, sequence: true}
