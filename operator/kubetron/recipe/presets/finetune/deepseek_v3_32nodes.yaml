extends: deepseek_v3
none:
  resources: {nodes: 32}
  parallelism: {expert: 32}
  training:
    recompute: {granularity: full, method: uniform, layers: 1}
