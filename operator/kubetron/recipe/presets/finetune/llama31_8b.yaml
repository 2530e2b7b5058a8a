extends: llama3_8b
spec:
  initFrom: {huggingface: meta-llama/Llama-3.1-8B}
variants:
  performance:
    lora:
      communication: {gradReduceInFp32: true}
