from tests.support.recipes import tiny


def text(**data):
    return tiny(data={"format": "text", "sources": [{"path": "/a"}], "tokenizer": {"type": "bytes"}} | data)


CASES = [
    (tiny(data={"sources": [{"path": "/a"}]}), "spec.data.format: mock would ignore data.sources"),
    (text(sources=[]), "spec.data.sources: format text has nothing to read"),
    (text(sources=[{}]), "spec.data.sources[0]: it needs either path or sample"),
    (text(sources=[{"path": "/a", "weight": 1}, {"path": "/b"}]), "spec.data.sources[1].weight: "),
    (text(split=[0, 1, 1]), "spec.data.split: it leaves nothing to train on"),
    (text(split=[1, 0, 0]) | {"evaluation": {"everySteps": 1}}, "spec.evaluation.everySteps: "),
    (text(tokenizer={}), "spec.data.tokenizer.type: text needs a tokenizer"),
    (text(tokenizer={"type": "huggingface"}), "spec.data.tokenizer.path: it is required"),
    (text(tokenizer={"path": "gpt2"}), "spec.data.tokenizer.path: type none reads no files"),
    (
        tiny(model={"vocabSize": 256}, data={"tokenizer": {"type": "bytes"}}),
        "spec.model.vocabSize: 256 is less",
    ),
]
