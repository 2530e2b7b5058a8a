description: Llama 3 8B with a context of 16k tokens
extends: llama3_8b
spec:
  resources: {nodes: 2}
  parallelism: {tensor: 4, sequence: true, pipeline: 2, context: 2}
  training: {sequenceLength: 16384}
variants:
  performance:
    parallelism: {tensor: 2, pipeline: 1, context: 1}
    training: {gcEverySteps: 100}
    communication: {gradReduceInFp32: false, tensorOverlap: true}
  fp8:
    parallelism: {tensor: 2, pipeline: 1, context: 1}
    training: {precision: fp8, fp8: {scaling: tensorwise}, gcEverySteps: 100}
    communication: {gradReduceInFp32: false, tensorOverlap: true}
