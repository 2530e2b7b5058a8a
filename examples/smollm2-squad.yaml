# Teaches SmolLM2-135M to answer questions on a passage, with LoRA, in a few minutes on two CPU cores.
# The claim `models` holds the model's folder and a file in SQuAD's format. Pods that reach the hub can
# take `initFrom: {huggingface: HuggingFaceTB/SmolLM2-135M}` instead.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata:
  name: smollm2-squad
spec:
  task: finetune
  resources: {nodes: 2, devicesPerNode: 1, device: cpu}
  volumes: [{claimName: models, mountPath: /models, readOnly: true}]
  initFrom: {huggingface: /models/SmolLM2-135M}
  model:  # from `kubetron new --from-hf HuggingFaceTB/SmolLM2-135M`
    layers: 30
    hiddenSize: 576
    ffnHiddenSize: 1536
    attentionHeads: 9
    kvHeads: 3
    vocabSize: 49152
    tiedEmbeddings: true
    rope: {base: 100000}
  peft: {method: lora, rank: 16, alpha: 32}
  data:
    format: squad
    train: [{path: /models/train.jsonl}]
  training: {epochs: 1, globalBatchSize: 4, sequenceLength: 512, precision: fp32}
  optimizer: {lr: 5.0e-4, weightDecay: 0}
  schedule: {warmupSteps: 5}
  export: {format: huggingface}
