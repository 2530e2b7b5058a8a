from kubetron.recipe.merge import merge

OVERLAP, PASSED = "spec.communication.tensorOverlap", "spec.megatron.transformer"
LITE = {"preset": "deepseek_v2_lite", "resources": {"device": "B200"}}
TUNED = {"preset": "llama3_70b", "variant": "performance", "resources": {"device": "B200"}}
TUNED |= {"parallelism": {"tensor": 4}}
CONTEXT = {"preset": "llama3_8b"}


def fp8(spec, scaling="tensorwise", **changes):
    return merge(spec, merge({"training": {"precision": "fp8", "fp8": {"scaling": scaling}}}, changes))


def passing(spec, **values):
    return spec | {"megatron": {"transformer": values}}


CASES = [
    (
        fp8(LITE, parallelism={"tensor": 8, "expertTensor": 1}),
        "spec.training.precision: linear_fc2 of the MLP is 1368 wide on a rank, and FP8's tensorwise scaling "
        "needs a multiple of 16; lower parallelism.tensor",
    ),
    (
        fp8(LITE, "mxfp8", parallelism={"tensor": 4, "expertTensor": 1}),
        "spec.training.precision: linear_fc2 of the MLP is 2736 wide",
    ),
    (
        fp8(LITE, model={"moe": {"ffnHiddenSize": 1400}}),
        "spec.training.precision: linear_fc2 of an expert is 1400 wide",
    ),
    (
        fp8(LITE, model={"mla": {"kvRank": 504}}),
        "spec.training.precision: linear_kv_down_proj of attention is 568 wide",
    ),
    (fp8(TUNED, "blockwise"), f"{OVERLAP}: Userbuffers cannot gather FP8 with blockwise"),
    (
        fp8(TUNED, "mxfp8", training={"sequenceLength": 8448}),
        f"{OVERLAP}: with mxfp8, Userbuffers needs multiples of 128",
    ),
    (merge(TUNED, {"training": {"precision": "fp16"}}), f"{OVERLAP}: Userbuffers sums in bf16"),
    (
        merge(TUNED, {"resources": {"nodes": 32, "devicesPerNode": 2}}),
        f"{OVERLAP}: Userbuffers maps its peers' memory",
    ),
    (
        {
            "preset": "llama32_1b",
            "resources": {"devicesPerNode": 6},
            "model": {"attentionHeads": 24, "kvHeads": 6, "hiddenSize": 1536, "ffnHiddenSize": 6144},
            "parallelism": {"tensor": 6, "sequence": True},
            "training": {"sequenceLength": 6144},
            "communication": {"tensorOverlap": True},
        },
        f"{OVERLAP}: Userbuffers has kernels for 2, 4, 8, 16 or 32",
    ),
    (passing(CONTEXT, window_size=[128, 0]), f"{PASSED}.window_size: a ring"),
    (passing(CONTEXT, attention_backend="unfused"), f"{PASSED}.attention_backend: context"),
    (passing(CONTEXT | {"model": {"kvHeads": 1}}, cp_comm_type="a2a"), f"{PASSED}.cp_comm_type: a2a cannot"),
    (
        passing(fp8(CONTEXT, "blockwise"), fp8_dot_product_attention=True),
        f"{PASSED}.fp8_dot_product_attention: there is no",
    ),
]
