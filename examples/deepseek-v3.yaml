# DeepSeek-V3 on 128 nodes of 8 GPUs, from a weighted blend. `preset: deepseek_v3_32nodes` needs a quarter of them.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata:
  name: deepseek-v3
spec:
  preset: deepseek_v3
  volumes: [{claimName: corpus, mountPath: /data, readOnly: true}]
  data:
    format: indexed
    sources:
      - {path: /data/web_text_document, weight: 0.7}
      - {path: /data/code_text_document, weight: 0.3}
    split: [9999, 8, 2]
  storage: {claimName: runs}
