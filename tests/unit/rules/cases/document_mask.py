from kubetron.recipe.merge import merge
from tests.support.recipes import tiny
from tests.unit.rules.cases.data import A, bert, retro, text

MASK = {"data": {"documentMask": True}}
CONTEXT = {"parallelism": {"context": 2}}


def on_gpus(*changes, **options):
    spec = tiny(resources={"device": "H100", "devicesPerNode": 2}, training={"precision": "bf16"})
    for change in (MASK, {"megatron": {"transformer": options}}, *changes):
        spec = merge(spec, change)
    return spec


CASES = [
    (bert(**MASK), "spec.data.documentMask: a sample of the bert family is from one document"),
    (retro(A[0], documentMask=True), "spec.data.documentMask: the retro family's chunks"),
    (text(format="squad", documentMask=True), "spec.data.documentMask: no example of squad data attends"),
    *(
        (
            tiny(megatron={"dataset": {name: True}}),
            f"spec.megatron.dataset.{name}: data.documentMask takes its place",
        )
        for name in ("reset_attention_mask", "reset_position_ids", "inter_document_masking")
    ),
    (
        on_gpus({"training": {"precision": "fp32"}}),
        "spec.training.precision: Transformer Engine has no fused kernel for data.documentMask in fp32",
    ),
    (
        on_gpus(CONTEXT, {"model": {"attentionDropout": 0.1}}),
        "spec.model.attentionDropout: Transformer Engine has no fused kernel",
    ),
    (
        on_gpus({"training": {"precision": "fp8", "sequenceLength": 64}}, fp8_dot_product_attention=True),
        "spec.megatron.transformer.fp8_dot_product_attention: Transformer Engine has no fused kernel",
    ),
    (on_gpus(attention_backend="unfused"), "spec.megatron.transformer.attention_backend: data.documentMask"),
    (on_gpus(CONTEXT, cp_comm_type="p2p"), "spec.megatron.transformer.cp_comm_type: with data.documentMask"),
]
