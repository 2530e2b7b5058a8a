# RETRO on two GPUs, in fp16, on mock data. The values below are the preset's, but for the run's length.
# For real text, index it with `kubetron data retro-index`, and replace `data` with:
#   {format: retro, sources: [{path: /data/web-index}], split: [900, 50, 50]}
# To start from an earlier RETRO or GPT run, add:
#   initFrom: {checkpoint: team/earlier, strict: false}
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata:
  name: retro
spec:
  preset: retro
  resources: {nodes: 1, devicesPerNode: 2}
  model:
    retro:
      chunkSize: 64
      neighbors: 2
      encoderLayers: 4
      encoderCrossAttention: [3]
      decoderCrossAttention: [3, 5]
  parallelism: {tensor: 1}
  training:
    steps: 1000
    globalBatchSize: 8
    microBatchSize: 4
    sequenceLength: 2048
    precision: fp16
    lossScale: {initial: 4294967296, growthInterval: 1000, hysteresis: 2}
  schedule: {warmupSteps: 100, constantSteps: 0}
  data: {format: mock}
  evaluation: {everySteps: 100}
  checkpoint: {keepBest: 10, monitor: validationLoss, resume: auto}
