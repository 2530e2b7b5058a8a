# Llama 3.1 405B on 64 nodes of 8 H100s, with NVIDIA's tuned settings, from Megatron's indexed files.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata:
  name: llama31-405b
spec:
  preset: llama31_405b
  variant: performance
  resources: {device: H100}
  volumes: [{claimName: corpus, mountPath: /data, readOnly: true}]
  data:
    format: indexed
    sources: [{path: /data/web_text_document}]
  storage: {claimName: runs}
