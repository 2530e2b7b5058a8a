"""Changes that give the tiny model the architecture of a larger one."""

DEEP = {"model": {"layers": 4}}  # one for each stage of an interleaved pipeline
QWEN = {"model": {"qkNorm": True, "headDim": 16}}
MIXTRAL = {"model": {"moe": {"experts": 4, "topK": 2, "auxLossScale": 0.1, "zLossScale": 0.01}}}
LATENT = {"model": {"kvHeads": 4, "mla": {"kvRank": 12, "ropeHeadDim": 4, "valueHeadDim": 6}}}
# The weights of the small losses, and the bias's step, are large enough for a fault in them to show.
DEEPSEEK = {
    "model": {
        "layers": 3,  # a dense one, and two with experts
        "kvHeads": 4,
        "normEpsilon": 1e-6,
        "rope": {"scaling": {"type": "yarn", "factor": 40, "originalContext": 64, "mscale": 0.707}},
        "mla": {"qRank": 20, "kvRank": 12, "ropeHeadDim": 8, "valueHeadDim": 6},
        "mtp": {"layers": 1, "lossScale": 0.5},
        "moe": {
            "experts": 8,
            "topK": 4,
            "ffnHiddenSize": 12,
            "sharedFfnHiddenSize": 24,
            "denseLayers": 1,
            "score": "sigmoid",
            "groups": 4,
            "groupTopK": 2,
            "topKScale": 2.5,
            "routerInFp32": True,
            "expertBias": True,
            "biasUpdateRate": 0.03,
            "balancing": "seqAuxLoss",
            "auxLossScale": 0.1,
            "zLossScale": 0.01,
        },
    }
}
# Four chunks, and positions in half of each head.
RETRO = {
    "model": {
        "family": "retro",
        "layers": 3,
        "kvHeads": 4,
        "retro": {
            "chunkSize": 4,
            "encoderLayers": 2,
            "encoderCrossAttention": [0],
            "decoderCrossAttention": [1, 2],
            "rotaryDim": 4,
        },
    },
    "training": {"microBatchSize": 2},
    "evaluation": {"everySteps": 2, "batches": 1},
}


def depth_for(*changes):
    """A pipeline has several layers on each rank."""
    return DEEP if any("pipeline" in change.get("parallelism", {}) for change in changes) else {}


def moe(**settings):
    return {"model": {"moe": settings}}


def split(**sizes):
    return {"parallelism": sizes}


def retro(**settings):
    return {"model": {"retro": settings}}
