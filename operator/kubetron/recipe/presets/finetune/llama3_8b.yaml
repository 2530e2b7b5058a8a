extends: common
spec:
  initFrom: {huggingface: meta-llama/Meta-Llama-3-8B}
lora:
  peft: {rank: 8, alpha: 16}
  optimizer: {distributed: false}
none:
  parallelism: {tensor: 2}
variants:
  performance:
    spec:
      training: {globalBatchSize: 8, sequenceLength: 4096, gcEverySteps: 100}
      communication: {gradReduceInFp32: false}
      data: {packing: true}
    lora:
      peft: {targets: [linear_qkv]}
    none:
      parallelism: {tensor: 1}
      communication: {overlapGradReduce: true, overlapParamGather: true}
