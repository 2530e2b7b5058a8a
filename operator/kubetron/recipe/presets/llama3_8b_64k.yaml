description: Llama 3 8B with a context of 64k tokens
extends: llama3_8b
spec:
  resources: {nodes: 4}
  parallelism: {tensor: 4, sequence: true, pipeline: 2, context: 4}
  training: {sequenceLength: 65536}
variants: {}
