from kubetron.recipe.merge import merge
from tests.support.recipes import on, tiny

LORA = {"peft": {"method": "lora"}, "initFrom": {"checkpoint": "/base"}}
SQUAD = {"format": "squad", "tokenizer": {"type": "bytes"}}
A = [{"path": "/a"}]
WITH_MTP = {"mtp": {"layers": 1}}


def lora(spec, **peft):
    return merge(spec, merge(LORA, {"peft": peft}))


CHAT = {"format": "chat", "sources": A, "tokenizer": {"type": "huggingface", "path": "/a"}}

CASES = [
    (tiny(task="finetune"), "spec.initFrom: without it, fine-tuning would start from random weights"),
    (tiny(peft={"method": "lora"}), "spec.initFrom: without it"),
    ({"preset": "bert_110m", "task": "finetune"}, "spec.task: bert_110m has no fine-tuning settings"),
    (tiny(peft={"rank": 4}), "spec.peft.method: none would ignore the rest"),
    (lora(tiny(model={"family": "bert"})), "spec.peft.method: LoRA is for the gpt family"),
    (lora(tiny(model=WITH_MTP)), "spec.model.mtp.layers: LoRA does not train"),
    (lora(on(2, fsdp=True)), "spec.parallelism.fsdp: Kubetron does not shard frozen weights"),
    (lora(tiny(initFrom={"checkpoint": "/base", "load": "all"})), "spec.initFrom.load: an adapter starts"),
    (
        lora(on(2, pipeline=2)) | {"communication": {"deferEmbeddingGrad": True}},
        "spec.communication.deferEmbeddingGrad: under LoRA",
    ),
    (lora(tiny(), targets=["linear_q_proj"]), "spec.peft.targets: linear_q_proj is not in this model"),
    (
        lora(tiny(model={"moe": {"experts": 4}}), targets=["linear_fc1"]),
        "spec.peft.targets: linear_fc1 takes no adapter in a model with experts; choose from linear_qkv or",
    ),
    (tiny(training={"steps": 0}), "spec.training.steps: it is required"),
    (tiny(training={"steps": 2, "epochs": 1}), "spec.training.epochs: training.steps gives the run's length"),
    (
        tiny(training={"steps": 2, "tokens": 1e6}),
        "spec.training.tokens: training.steps gives the run's length",
    ),
    (tiny(training={"tokens": 1e18}), "spec.training.tokens: it comes to"),
    (tiny(training={"epochs": 1}), "spec.training.epochs: mock data has no end"),
    (tiny(data={"format": "squad"}), "spec.data.tokenizer.type: squad needs a tokenizer"),
    (tiny(data=SQUAD | {"format": "chat", "sources": A}), "spec.data.tokenizer.type: chat needs a chat"),
    (tiny(data=SQUAD | {"sources": [{"sample": "pydoc"}]}), "spec.data.sources[0].sample: it is text, not"),
    (tiny(data=SQUAD | {"split": [9, 1, 0]}), "spec.data.split: the hub's SQuAD has its own splits"),
    (tiny(data=SQUAD, model=WITH_MTP), "spec.model.mtp.layers: prediction layers do not train on squad"),
    (tiny(data=SQUAD, training={"sequenceLength": 2}), "spec.training.sequenceLength: it leaves no room"),
    (
        tiny(data=SQUAD | {"tokenizer": {"type": "wordpiece", "path": "/a"}}, model={"family": "bert"}),
        "spec.data.format: squad is for the gpt family",
    ),
    (tiny(data=SQUAD, model={"moe": {"experts": 4, "capacityFactor": 1}}), "spec.model.moe.capacityFactor: "),
    (
        tiny(data=SQUAD, megatron={"dataset": {"eod_mask_loss": True}}),
        "spec.megatron.dataset.eod_mask_loss: with",
    ),
    (tiny(data=SQUAD | {"chatTemplate": "/a.jinja"}), "spec.data.chatTemplate: format squad has no template"),
    (tiny(data=CHAT | {"chatTemplate": "{{ messages }}"}), "spec.data.chatTemplate: it is Jinja"),
    (
        tiny(data=CHAT | {"chatTemplateArguments": {"tools": []}}),
        "spec.data.chatTemplateArguments.tools: the",
    ),
    (
        tiny(data=CHAT | {"chatTemplateArguments": {"a-b": 1}}),
        "spec.data.chatTemplateArguments.a-b: it is not",
    ),
    (tiny(data={"packing": True}), "spec.data.packing: format mock has no examples to pack"),
    (
        on(2, {"moe": {"experts": 4, "dispatcher": "allgather"}}, context=2, expert=2)
        | {"data": SQUAD | {"packing": True}},
        "spec.data.packing: over 2 context-parallel ranks packed sequences vary in length",
    ),
]
