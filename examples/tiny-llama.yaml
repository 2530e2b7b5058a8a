# A small Llama that learns Python's language reference in a few minutes, with no GPU.
# Each of the two pods holds one pipeline stage, shared by two tensor-parallel ranks.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata:
  name: tiny-llama
spec:
  resources: {nodes: 2, devicesPerNode: 2, device: cpu}
  model:
    layers: 4
    hiddenSize: 64
    ffnHiddenSize: 192
    attentionHeads: 4
    kvHeads: 2
    vocabSize: 257
  parallelism: {tensor: 2, pipeline: 2}
  training: {steps: 100, globalBatchSize: 16, microBatchSize: 8, sequenceLength: 64, precision: fp32}
  optimizer: {lr: 3.0e-3}
  schedule: {warmupSteps: 10}
  data:
    format: text
    sources: [{sample: pydoc}]
    split: [90, 10, 0]
    tokenizer: {type: bytes}
  evaluation: {everySteps: 50, batches: 2}
  checkpoint: {everySteps: 50}
  storage: {size: 1Gi}
