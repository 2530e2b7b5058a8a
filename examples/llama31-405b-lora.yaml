# Llama 3.1 405B tuned on SQuAD with LoRA, on 3 nodes of 8 H100s. The weights and the data come from the hub.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata:
  name: llama31-405b-lora
spec:
  preset: llama31_405b
  task: finetune
  resources: {device: H100}
  huggingface: {tokenSecretRef: {name: hf, key: token}}
  export: {lora: adapter}
  storage: {claimName: runs}
