from tests.support.recipes import on

LAYOUT = "spec.parallelism.pipelineLayout"
RECOMPUTED_NORMS = {"granularity": "selective", "modules": ["layernorm"]}
CASES = [
    (
        {"preset": "llama31_405b", "resources": {"nodes": 40}},
        "spec.resources.nodes: 40 x 8 = 320 devices is not a multiple of tensor x pipeline x context"
        " = 8 x 8 x 4 = 256; use 32 or 64 nodes, or change spec.parallelism",
    ),
    (
        on(3),
        "spec.training.globalBatchSize: 8 is not a multiple of microBatchSize x data-parallel size"
        " = 1 x 3 = 3; use 6 or 9",
    ),
    (
        on(2, training={"globalBatchSize": 3}, pipeline=2, virtualPipeline=2),
        "spec.training.globalBatchSize: it gives 3 / (1 x 1) = 3 microbatches, and interleaving needs a"
        " multiple of the 2 pipeline ranks; use 2 or 4, or set parallelism.virtualPipeline to 1",
    ),
    (on(8, tensor=8), "spec.parallelism.tensor: 4 attention heads cannot be shared evenly by 8 ranks; use 4"),
    (
        on(4, {"attentionHeads": 12, "kvHeads": 6, "headDim": 8}, tensor=4),
        "spec.parallelism.tensor: 6 key-value heads cannot be shared evenly by 4 ranks; use 2",
    ),
    (
        on(4, {"ffnHiddenSize": 66}, tensor=4),
        "spec.parallelism.tensor: an ffnHiddenSize of 66 cannot be shared",
    ),
    (
        on(8, {"attentionHeads": 8, "kvHeads": 1, "headDim": 2}, tensor=8),
        "spec.parallelism.tensor: the 20 rows of the query, key and value projection",
    ),
    (on(1, sequence=True), "spec.parallelism.sequence: it splits tokens"),
    (
        on(2, training={"sequenceLength": 18}, context=2),
        "spec.training.sequenceLength: 18 is not a multiple of 2 x context = 2 x 2 = 4; use 16 or 20",
    ),
    (
        on(4, training={"sequenceLength": 18}, tensor=4, sequence=True),
        "spec.training.sequenceLength: 18 is not a multiple of context x tensor = 1 x 4 = 4; use 16 or 20",
    ),
    (
        on(1, {"hiddenSize": 34}),
        "spec.model.hiddenSize: 34 cannot be shared evenly by 4 attention heads; use 32 or 36",
    ),
    (on(1, {"headDim": 7}), "spec.model.headDim: rotary positions turn pairs"),
    (
        on(1, {"kvHeads": 3}),
        "spec.model.kvHeads: 4 attention heads cannot be shared evenly by 3 key-value heads",
    ),
    (on(1, virtualPipeline=2), "spec.parallelism.virtualPipeline: 2 chunks cannot be interleaved on 1"),
    (
        on(8, pipeline=8),
        "spec.parallelism.pipeline: pipeline x virtualPipeline = 8 x 1 = 8 stages is more than",
    ),
    (
        on(2, pipeline=2, virtualPipeline=4),
        "spec.parallelism.virtualPipeline: pipeline x virtualPipeline = 2 x 4",
    ),
    (on(2, pipeline=2, pipelineLayout="Ett | ttL"), f"{LAYOUT}: ' ' is out of place"),
    (on(2, pipeline=2, pipelineLayout="E((t)*2|)*2L"), f"{LAYOUT}: '(' is out of place"),
    (on(2, pipeline=2, pipelineLayout="Et|t|ttL"), f"{LAYOUT}: 3 stages cannot be shared evenly by 2"),
    (on(2, pipeline=2, virtualPipeline=2, pipelineLayout="Ett|ttL"), f"{LAYOUT}: it has 2 stages"),
    (on(2, pipeline=2, pipelineLayout="|Et*4L"), f"{LAYOUT}: the embedding must come first"),
    (on(2, pipeline=2, pipelineLayout="Ett|tLt"), f"{LAYOUT}: the loss must come last"),
    (on(2, pipeline=2, pipelineLayout="Ett|tL"), f"{LAYOUT}: it places 3 layers, and the model has 4"),
    (on(2, pipeline=2, pipelineLayout="Ett|ttmL"), f"{LAYOUT}: it places 1 multi-token prediction layers"),
    (
        on(2, {"mtp": {"layers": 1}}, pipeline=2, pipelineLayout="Ettm|ttL"),
        f"{LAYOUT}: the prediction layers must come just before the loss",
    ),
    (on(1, expertTensor=2), "spec.parallelism.expertTensor: 1 x 1 = 1 devices is not a multiple"),
    (on(1, {"moe": {"topK": 4}}), "spec.model.moe: its options would have no effect"),
    (on(1, {"mla": {"kvRank": 8}, "kvHeads": 2}), "spec.model.kvHeads: latent attention"),
    (
        on(2, {"mla": {"kvRank": 8}}, tensor=2, sequence=False),
        "spec.parallelism.sequence: without it, latent",
    ),
    (
        on(
            3,
            {"mla": {"kvRank": 8}, "rope": {"scaling": {"type": "yarn"}}},
            {"sequenceLength": 12},
            context=3,
        ),
        "spec.parallelism.context: YaRN's original context of 4096 is not a multiple of 2 x context = 2 x 3"
        " = 6; use 2 or 4",
    ),
    (on(1, {"rope": {"scaling": {"type": "yarn"}}}), "spec.model.rope.scaling.type: ordinary attention"),
    (on(2, {"family": "bert"}, context=2), "spec.parallelism.context: the bert family"),
    (
        on(1, {"family": "bert", "bert": {"style": "huggingface"}}, {"recompute": RECOMPUTED_NORMS}),
        "spec.training.recompute.modules: layernorm cannot be recomputed: this style",
    ),
    (on(1, {"family": "bert", "bert": {"maxPositions": 8}}), "spec.training.sequenceLength: 16 is more"),
]
