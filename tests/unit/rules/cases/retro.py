from kubetron.recipe.merge import merge
from tests.support.recipes import tiny

LACKS = "the retro family has no"
FULL = {"granularity": "full"}
SPLIT = {"tensor": 2, "sequence": True}
ONE_TOKEN_CHUNKS = {"model": {"retro": {"chunkSize": 1}}, "resources": {"devicesPerNode": 4}}


def retro(**sections):
    return merge({"preset": "retro", "data": {"format": "mock"}}, sections)


def shaped(**options):
    return retro(model={"retro": options})


CASES = [
    (tiny(model={"retro": {"neighbors": 3}}), "spec.model.retro: its options would have no effect"),
    (
        retro(training={"sequenceLength": 1000}),
        "spec.training.sequenceLength: 1000 is not a multiple of model.retro.chunkSize, 64; use 960 or 1024",
    ),
    (shaped(decoderCrossAttention=[6]), "spec.model.retro.decoderCrossAttention: the decoder has no layer 6"),
    (shaped(encoderCrossAttention=[4]), "spec.model.retro.encoderCrossAttention: the encoder has no layer 4"),
    (shaped(decoderCrossAttention=[5, 3, 3]), "spec.model.retro.decoderCrossAttention: it must name each"),
    (shaped(decoderCrossAttention=[]), "spec.model.retro.decoderCrossAttention: "),
    (shaped(rotaryDim=7), "spec.model.retro.rotaryDim: rotary positions turn pairs"),
    (retro(model={"headDim": 7}), "spec.model.headDim: rotary positions turn pairs"),
    (
        retro(**ONE_TOKEN_CHUNKS, parallelism=SPLIT | {"tensor": 4}),
        "spec.parallelism.sequence: a neighbor's 2 tokens cannot be shared evenly by 4",
    ),
    (retro(parallelism={"pipeline": 2}), f"spec.parallelism.pipeline: {LACKS} pipeline"),
    (retro(parallelism={"context": 2}), f"spec.parallelism.context: {LACKS} context"),
    (retro(parallelism={"fsdp": True}, training={"precision": "bf16"}), f"spec.parallelism.fsdp: {LACKS}"),
    (
        retro(parallelism=SPLIT, communication={"tensorOverlap": True}),
        f"spec.communication.tensorOverlap: {LACKS}",
    ),
    (retro(model={"moe": {"experts": 4}}), f"spec.model.moe: {LACKS}"),
    (retro(model={"mla": {"kvRank": 8}, "qkNorm": False}), f"spec.model.mla: {LACKS}"),
    (retro(model={"mtp": {"layers": 1}}), f"spec.model.mtp: {LACKS}"),
    (retro(model={"qkNorm": True}), f"spec.model.qkNorm: {LACKS}"),
    (retro(model={"rope": {"scaling": {"type": "llama3"}}}), f"spec.model.rope.scaling: {LACKS}"),
    (retro(training={"precision": "fp8"}), f"spec.training.precision: {LACKS} FP8"),
    (retro(training={"recompute": FULL | {"layers": 2}}), f"spec.training.recompute.layers: {LACKS}"),
    (retro(export={"format": "huggingface"}), f"spec.export.format: {LACKS}"),
    (retro(initFrom={"huggingface": "team/model"}), f"spec.initFrom.huggingface: {LACKS}"),
    (
        retro(megatron={"transformer": {"cpu_offloading": True, "cpu_offloading_num_layers": 1}}),
        f"spec.megatron.transformer.cpu_offloading: {LACKS}",
    ),
    (
        retro(initFrom={"checkpoint": "/a"}, peft={"method": "lora"}),
        "spec.peft.method: LoRA is for the gpt family",
    ),
    (retro(initFrom={"checkpoint": "/models/retro.nemo"}), "spec.initFrom.checkpoint: Kubetron cannot read"),
    (tiny(initFrom={"huggingface": "/models/a.NEMO"}), "spec.initFrom.huggingface: Kubetron cannot read"),
]
