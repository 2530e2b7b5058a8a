from tests.support.recipes import on


def sparse(parallelism=None, **moe):
    return on(2, {"moe": {"experts": 8} | moe}, **parallelism or {})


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
    (sparse({"tensor": 2}, ffnHiddenSize=9), "spec.parallelism.expertTensor: experts of width 9"),
    (sparse({"tensor": 2}, sharedFfnHiddenSize=9), "spec.parallelism.tensor: a moe.shared"),
    (sparse({"tensor": 2, "sequence": False}), "spec.parallelism.sequence: each of the 2"),
    (sparse(denseLayers=4), "spec.model.moe.denseLayers: 4 dense layers leave none"),
    (sparse(groups=3), "spec.model.moe.groups: 8 experts cannot form 3 equal groups; use 2 or 4"),
    (sparse(groups=2, groupTopK=3), "spec.model.moe.groupTopK: 3 exceeds the lesser of the 2 groups"),
    (
        sparse(groups=4, topK=3),
        "spec.model.moe.topK: 3 is more than experts / groups x groupTopK = 8 / 4 x 1",
    ),
    (sparse(topK=1), "spec.model.moe.preSoftmax: "),
    (sparse(expertBias=True), "spec.model.moe.expertBias: it needs sigmoid"),
    (sparse(padToCapacity=True), "spec.model.moe.padToCapacity: there is no capacity"),
    (sparse(padToCapacity=True, capacityFactor=1, dispatcher="flex"), "spec.model.moe.padToCapacity: DeepEP"),
    (sparse(padToCapacity=True, capacityFactor=5), "spec.model.moe.padToCapacity: the capacity is more"),
    (
        sparse(padToCapacity=True, capacityFactor=1, score="sigmoid", expertBias=True),
        "spec.model.moe.padToCapacity: padded experts look equally busy",
    ),
    (
        {"preset": "mixtral_8x7b", "model": {"moe": {"dispatcher": "flex"}}, "parallelism": {"expert": 1}},
        "spec.model.moe.dispatcher: DeepEP sends tokens between ranks",
    ),
    (sparse(sharedExpertOverlap=True), "spec.model.moe.sharedExpertOverlap: "),
]
