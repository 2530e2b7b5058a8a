spec:
  resources: {nodes: 1, devicesPerNode: 8}
  training: {steps: 1000, globalBatchSize: 128, sequenceLength: 2048}
  optimizer: {beta2: 0.98, epsilon: 1.0e-5}
  schedule: {warmupSteps: 50, minLrRatio: 0}
  evaluation: {everySteps: 30}
  data: {format: squad}
  checkpoint: {everySteps: 50, keepBest: 2}
lora:
  peft: {method: lora, rank: 32, alpha: 32}
  optimizer: {lr: 1.0e-4}
none:
  optimizer: {lr: 5.0e-6}
