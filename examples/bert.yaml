# Three steps of BERT base on one GPU, on mock data. `style: megatron` is the other kind of BERT.
# For real text, replace `data` with:
#   {format: text, sources: [{path: /data/books}],
#    tokenizer: {type: wordpiece, path: google-bert/bert-base-uncased}}
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata:
  name: bert
spec:
  preset: bert_110m
  resources: {nodes: 1, devicesPerNode: 1}
  model:
    bert: {style: huggingface}
  parallelism: {tensor: 1, pipeline: 1}
  training: {steps: 3, globalBatchSize: 8, microBatchSize: 1, sequenceLength: 512, precision: bf16}
  optimizer: {lr: 1.0e-4, beta2: 0.98, epsilon: 1.0e-8, weightDecay: 0.01, clipGrad: 1.0, distributed: true}
  schedule: {type: constant, warmupSteps: 0}
  data: {format: mock}
  evaluation: {everySteps: 2, batches: 2, testBatches: 0}
  logging: {everySteps: 1}
  checkpoint: {everySteps: 2, keepLast: 1, keepBest: 1, monitor: trainLoss, resume: auto}
