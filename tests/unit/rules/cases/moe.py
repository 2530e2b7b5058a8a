from kubetron.recipe.merge import merge
from tests.support.recipes import on


def with_experts(parallelism=None, **moe):
    return on(2, {"moe": {"experts": 8} | moe}, **parallelism or {})


OVERLAPPED = {"preset": "mixtral_8x7b", "communication": {"expertOverlap": True}}
CASES = [
    (
        {"preset": "deepseek_v3", "resources": {"nodes": 64}},
        "spec.parallelism.expert: 64 x 8 = 512 devices is not a multiple of expertTensor x expert x pipeline"
        " = 1 x 64 x 16 = 1024; set expert to 32, or use 128 nodes",
    ),
    (
        {
            "preset": "deepseek_v3",
            "resources": {"nodes": 96},
            "parallelism": {"expert": 48},
            "training": {"globalBatchSize": 4800},
        },
        "spec.parallelism.expert: 256 experts cannot be shared evenly by 48 ranks; use 32 or 64",
    ),
    (on(2, expert=2), "spec.parallelism.expert: the model has no experts"),
    (with_experts({"tensor": 2}, ffnHiddenSize=9), "spec.parallelism.expertTensor: experts of width 9"),
    (with_experts({"tensor": 2}, sharedFfnHiddenSize=9), "spec.parallelism.tensor: a moe.shared"),
    (with_experts({"tensor": 2, "sequence": False}), "spec.parallelism.sequence: each of the 2"),
    (with_experts(denseLayers=4), "spec.model.moe.denseLayers: 4 dense layers leave none"),
    (with_experts(groups=3), "spec.model.moe.groups: 8 experts cannot form 3 equal groups; use 2 or 4"),
    (with_experts(groups=2, groupTopK=3), "spec.model.moe.groupTopK: 3 exceeds the lesser of the 2 groups"),
    (
        with_experts(groups=4, topK=3),
        "spec.model.moe.topK: 3 is more than experts / groups x groupTopK = 8 / 4 x 1",
    ),
    (with_experts(topK=1), "spec.model.moe.preSoftmax: "),
    (with_experts(expertBias=True), "spec.model.moe.expertBias: it needs sigmoid"),
    (with_experts(padToCapacity=True), "spec.model.moe.padToCapacity: there is no capacity"),
    (
        with_experts(padToCapacity=True, capacityFactor=1, dispatcher="flex"),
        "spec.model.moe.padToCapacity: DeepEP",
    ),
    (
        with_experts(padToCapacity=True, capacityFactor=5),
        "spec.model.moe.padToCapacity: the capacity is more",
    ),
    (
        with_experts(padToCapacity=True, capacityFactor=1, score="sigmoid", expertBias=True),
        "spec.model.moe.padToCapacity: padded experts look equally busy",
    ),
    (
        {"preset": "mixtral_8x7b", "model": {"moe": {"dispatcher": "flex"}}, "parallelism": {"expert": 1}},
        "spec.model.moe.dispatcher: DeepEP sends tokens between ranks",
    ),
    *(
        (merge(OVERLAPPED, change), f"spec.communication.expertOverlap: {obstacle}")
        for change, obstacle in [
            ({"parallelism": {"expert": 1}}, "no token leaves"),
            ({"parallelism": {"virtualPipeline": 1}}, "a pipeline must be interleaved"),
            ({"training": {"recompute": {"granularity": "full"}}}, "it cannot recompute"),
            ({"training": {"precision": "fp32"}}, "it needs 16-bit"),
            ({"model": {"moe": {"dispatcher": "allgather"}}}, "the allgather dispatcher"),
            ({"model": {"mtp": {"layers": 2}}}, "it takes one MTP layer"),
            ({"task": "finetune", "peft": {"method": "none"}}, "its routers would count"),
        ]
    ),
    (with_experts(sharedExpertOverlap=True), "spec.model.moe.sharedExpertOverlap: "),
]
