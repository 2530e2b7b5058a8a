extends: llama3_70b
spec:
  initFrom: {huggingface: meta-llama/Llama-3.1-70B}
variants:
  performance:
    lora:
      communication: {gradReduceInFp32: true}
