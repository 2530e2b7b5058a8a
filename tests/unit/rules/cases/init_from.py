from tests.support.recipes import tiny

HUB, EXPORT = {"huggingface": "team/model"}, {"format": "huggingface"}

CASES = [
    (tiny(initFrom=HUB | {"checkpoint": "/a"}), "spec.initFrom: it names both"),
    (
        tiny(initFrom={"huggingface": "/models/a", "revision": "main"}),
        "spec.initFrom.revision: only a hub id",
    ),
    (
        tiny(initFrom={"huggingface": "https://example.com/a/b"}),
        "spec.initFrom.huggingface: https:// cannot be used here",
    ),
    (tiny(initFrom=HUB | {"step": 3}), "spec.initFrom.step: "),
    (tiny(initFrom=HUB | {"load": "all"}), "spec.initFrom.load: "),
    ({"preset": "bert_110m", "initFrom": HUB, "data": {"format": "mock"}}, "spec.model.bert.style: "),
    (tiny(export=EXPORT | {"lora": "adapter"}), "spec.export.lora: this run trains no adapter"),
    (tiny(export=EXPORT | {"from": "best"}), "spec.export.from: the best checkpoint is not kept"),
    (
        tiny(export=EXPORT, model={"activation": "gelu"}),
        "spec.export.format: transformers' llama cannot hold model.activation: gelu (it has swiglu)",
    ),
    (
        tiny(export=EXPORT, model={"moe": {"experts": 4, "sharedFfnHiddenSize": 16}}),
        "spec.export.format: transformers' mixtral cannot hold model.moe.sharedFfnHiddenSize: 16",
    ),
    (
        tiny(export=EXPORT, megatron={"transformer": {"rotary_interleaved": True}}),
        "spec.export.format: transformers' llama cannot hold megatron.transformer.rotary_interleaved",
    ),
    (
        {"preset": "bert_110m", "export": EXPORT},
        "spec.export.format: transformers' bert cannot hold model.bert.style: megatron",
    ),
]
