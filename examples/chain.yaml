# Four stages of a small Llama in one `kubectl apply`, with no GPU. Each waits for the one before, starts from
# its last checkpoint, and inherits its model, tokenizer, devices and batch.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata: {name: pretrain}
spec:
  resources: {device: cpu}
  model: {layers: 2, hiddenSize: 64, ffnHiddenSize: 192, attentionHeads: 4, vocabSize: 257}
  training: {steps: 100, globalBatchSize: 8, microBatchSize: 8, sequenceLength: 64, precision: fp32}
  optimizer: {lr: 3.0e-3}
  schedule: {type: constant, warmupSteps: 10}
  data: {format: text, sources: [{sample: pydoc}], tokenizer: {type: bytes}}
---
# The rate falls to 0, with Adam's state as pretraining left it.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata: {name: anneal}
spec:
  initFrom: {recipe: pretrain, load: optimizer}
  training: {steps: 30, seed: 2}
  schedule: {type: linear, minLrRatio: 0}
  data: {format: text, sources: [{sample: pydoc}]}
---
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata: {name: long}
spec:
  initFrom: {recipe: anneal}
  model: {rope: {base: 100000}}
  training: {steps: 20, sequenceLength: 256}
  optimizer: {lr: 3.0e-4}
  data: {format: text, sources: [{sample: pydoc}]}
---
# An adapter, on the longer context's rope.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata: {name: tune}
spec:
  initFrom: {recipe: long}
  peft: {method: lora, rank: 8}
  training: {steps: 20}
  data: {format: text, sources: [{sample: pydoc}]}
  export: {format: huggingface}
