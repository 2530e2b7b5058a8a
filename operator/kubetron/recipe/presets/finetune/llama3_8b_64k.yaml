extends: llama3_8b_16k
spec:
  resources: {nodes: 4}
  parallelism: {context: 4}
  training: {sequenceLength: 65536}
