description: DeepSeek-V3 on the fewest nodes
extends: deepseek_v3
spec:
  resources: {nodes: 32}
  parallelism: {pipeline: 8, expert: 32}
  training:
    recompute: {granularity: full, method: uniform, layers: 1}
variants:
  performance:
    model:
      moe: {sharedExpertOverlap: false}
    parallelism: {tensor: 4, virtualPipeline: 2}
    training:
      recompute: {granularity: selective, modules: [layernorm, moe_act, mla_up_proj]}
    communication: {expertOverlap: true}
  fp8:
    model:
      moe: {sharedExpertOverlap: false}
    parallelism: {tensor: 4, virtualPipeline: 2}
    training:
      precision: fp8
      fp8: {scaling: tensorwise}
      recompute: {granularity: selective, modules: [layernorm, moe_act, mla_up_proj]}
    communication: {expertOverlap: true}
    megatron:
      transformer: {moe_router_fusion: true}
