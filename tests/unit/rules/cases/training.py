from tests.support.recipes import on, tiny


def in_fp8(device="gpu", **training):
    return tiny(resources={"device": device}, training={"precision": "fp8"} | training)


def recomputing(*modules):
    return {"recompute": {"granularity": "selective", "modules": list(modules)}}


CASES = [
    (
        tiny(training={"kernels": "transformerEngine"}),
        "spec.training.kernels: Transformer Engine needs a GPU",
    ),
    (
        tiny(training={"recompute": {"granularity": "selective", "layers": 1}}),
        "spec.training.recompute.layers: ",
    ),
    (tiny(communication={"overlapParamGather": True}), "spec.communication.overlapParamGather: it needs"),
    (tiny(schedule={"warmupSteps": 3, "decaySteps": 3}), "spec.schedule.decaySteps: step 3 is within"),
    (tiny(schedule={"type": "wsd", "cooldownSteps": 5}), "spec.schedule.cooldownSteps: 5 is more than"),
    (tiny(schedule={"cooldownSteps": 1}), "spec.schedule.cooldownSteps: a cosine schedule has no cooldown"),
    (tiny(training=recomputing("moe_act")), "spec.training.recompute.modules: moe_act cannot"),
    (tiny(training=recomputing("mla_up_proj")), "spec.training.recompute.modules: mla_up_proj cannot"),
    (
        in_fp8(**recomputing("layernorm"), fp8={"scaling": "delayed"}),
        "spec.training.recompute.modules: layernorm cannot be recomputed: FP8",
    ),
    (tiny(training={"precision": "fp8"}), "spec.training.precision: the torch kernels do not have fp8"),
    (
        tiny(training={"precision": "bf16"}, optimizer={"precisionAware": True}),
        "spec.optimizer.precisionAware: the torch kernels",
    ),
    (in_fp8("A100"), "spec.training.precision: an A100 has no FP8"),
    (in_fp8(sequenceLength=24), "spec.training.sequenceLength: a rank gets 1 x 24 / 1 = 24 tokens"),
    (tiny(training={"lossScale": {"initial": 8}}), "spec.training.lossScale: it has no effect"),
    (tiny(communication={"tensorOverlap": True}), "spec.communication.tensorOverlap: it needs"),
    (tiny(communication={"deferEmbeddingGrad": True}), "spec.communication.deferEmbeddingGrad: it needs"),
    (tiny(parallelism={"fsdp": True}, optimizer={"distributed": False}), "spec.parallelism.fsdp: it needs"),
    (
        on(2, pipeline=2) | {"communication": {"deferEmbeddingGrad": True, "overlapGradReduce": True}},
        "spec.communication.deferEmbeddingGrad: Megatron cannot combine it with communication.overlap",
    ),
    (
        on(2, pipeline=2) | {"communication": {"deferEmbeddingGrad": True, "deferLimit": 1}},
        "spec.communication.deferEmbeddingGrad: Megatron cannot defer just one",
    ),
    (
        tiny(communication={"tensorOverlapTuning": [{"product": "fc1_dgrad", "multiprocessors": 2}] * 2}),
        "spec.communication.tensorOverlapTuning[1].product: fc1_dgrad is listed twice",
    ),
    (
        tiny(communication={"tensorOverlapTuning": [{"product": "qkv_wgrad", "multiprocessors": 0}]}),
        "spec.communication.tensorOverlapTuning[0].multiprocessors: the traffic of qkv_wgrad cannot",
    ),
    (tiny(initFrom={"step": 3}), "spec.initFrom: its options would have no effect"),
    (tiny(initFrom={"checkpoint": "/a", "load": "all", "strict": False}), "spec.initFrom.strict: "),
    (on(2, fsdp=True, pipeline=2), "spec.parallelism.fsdp: Megatron cannot combine it with parallelism.pipe"),
    (
        on(2, training={"precision": "fp16"}, fsdp=True),
        "spec.parallelism.fsdp: Megatron cannot combine it with fp16",
    ),
    (
        on(2, {"mtp": {"layers": 1}}, pipeline=2) | {"communication": {"deferEmbeddingGrad": True}},
        "spec.communication.deferEmbeddingGrad: Megatron cannot combine it with model.mtp",
    ),
    (
        on(1, {"mtp": {"layers": 1}}, {"recompute": {"granularity": "full", "layers": 2}}),
        "spec.training.recompute.layers: with model.mtp",
    ),
    (
        tiny(communication={"overlapGradReduce": True, "overlapParamGather": True, "alignParamGather": True}),
        "spec.communication.alignParamGather: it needs parallelism.virtualPipeline",
    ),
    (
        tiny(resources={"device": "gpu", "devicesPerNode": 2}, parallelism={"context": 2}),
        "spec.training.precision: Transformer Engine has no context-parallel attention in fp32",
    ),
]
