# A trial of Llama 3 8B on one node of 8 GPUs, on mock data.
apiVersion: kubetron.dev/v1alpha1
kind: TrainingRecipe
metadata:
  name: llama3-8b
spec:
  preset: llama3_8b
  resources: {nodes: 1}
  parallelism: {context: 1, pipeline: 2}  # on one node, the preset's layout leaves no room for NCCL
  training: {steps: 1000}
  schedule: {warmupSteps: 100}  # the preset's 2,000 would outlast the run
  evaluation: {everySteps: 400}
  checkpoint: {everySteps: 400, everyMinutes: 0, keepLast: all}
