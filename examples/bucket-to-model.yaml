# From Parquet shards in a bucket to a chat model in that bucket, as docs/bucket-to-model.md describes.
# The model is small enough for a CPU. Put in your own bucket, endpoint and vocabSize.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata: {name: pretrain}
spec:
  objectStore: {secretName: s3, endpoint: "https://minio.example.com:9000"}
  resources: {device: cpu}
  model: {layers: 2, hiddenSize: 64, ffnHiddenSize: 192, attentionHeads: 4, vocabSize: 49152}
  training: {steps: 40, globalBatchSize: 4, microBatchSize: 4, sequenceLength: 256, precision: fp32}
  optimizer: {lr: 3.0e-3}
  schedule: {type: constant, warmupSteps: 5}
  data:
    format: text
    sources: [{path: "s3://my-bucket/web/*.parquet"}]
    tokenizer: {type: huggingface, path: "s3://my-bucket/tokenizer"}
---
# The rate falls to 0 on the best text, with Adam's state as pretraining left it.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata: {name: anneal}
spec:
  initFrom: {recipe: pretrain, load: optimizer}
  training: {steps: 10}
  schedule: {type: linear, warmupSteps: 0, minLrRatio: 0}
  data:
    format: text
    sources: [{path: "s3://my-bucket/best/*.parquet"}]
---
# It learns the assistant's turns, in the tokenizer's chat template.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata: {name: chat}
spec:
  initFrom: {recipe: anneal}
  training: {steps: 100}
  schedule: {warmupSteps: 5}
  data:
    format: chat
    sources: [{path: "s3://my-bucket/chat/*.parquet"}]
  export: {format: huggingface}
  checkpoint: {copyTo: "s3://my-bucket/runs/chat"}
