extends: llama3_8b
spec:
  resources: {nodes: 2}
  parallelism: {tensor: 4, sequence: true, pipeline: 2, context: 2}
  training: {sequenceLength: 16384}
variants: {}
