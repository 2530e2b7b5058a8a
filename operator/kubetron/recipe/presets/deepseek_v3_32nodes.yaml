description: DeepSeek-V3 on the fewest nodes
extends: deepseek_v3
spec:
  resources: {nodes: 32}
  parallelism: {pipeline: 8, expert: 32}
  training:
    recompute: {granularity: full, method: uniform, layers: 1}
