from tests.support.recipes import tiny


def text(**data):
    return tiny(data={"format": "text", "sources": [{"path": "/a"}], "tokenizer": {"type": "bytes"}} | data)


def bert(**sections):
    return tiny(model={"family": "bert"}, **sections)


def retro(source, **data):
    model = {"family": "retro", "retro": {"chunkSize": 4, "decoderCrossAttention": [0]}}
    return tiny(model=model, data={"format": "retro", "sources": [source]} | data)


A = [{"path": "/a"}]
EOD = {"megatron": {"dataset": {"eod_mask_loss": True}}}
INDEXING = {"encoder": "sentence-transformers/all-MiniLM-L6-v2"}

CASES = [
    (text(retroIndex=INDEXING), "spec.data.retroIndex: format text has no neighbors"),
    (
        retro(A[0], retroIndex=INDEXING | {"neighbors": 1}, tokenizer={"type": "bytes"}),
        "spec.data.retroIndex.neighbors: model.retro.neighbors reads 2",
    ),
    (text(cache={"path": "s3://tokens/a"}), "spec.data.cache.path: tokens cannot be read from a bucket"),
    (retro(A[0], format="indexed"), "spec.data.format: indexed data has no neighbors"),
    (text(format="retro"), "spec.data.format: the gpt family reads no neighbors"),
    (retro({"sample": "pydoc"}), "spec.data.sources[0].sample: it has no neighbors"),
    (retro(A[0] | {"knnMap": "/b"}), "spec.data.sources[0].retrievalSet: it is required beside knnMap"),
    (retro(A[0] | {"retrievalSet": "/b"}), "spec.data.sources[0].knnMap: it is required beside"),
    (text(sources=[A[0] | {"knnMap": "/b"}]), "spec.data.sources[0].knnMap: format text has no neighbors"),
    (retro(A[0]) | EOD, "spec.megatron.dataset.eod_mask_loss: the retro family's data has no such setting"),
    (tiny(data={"blendFile": "/a"}), "spec.data.format: mock would ignore data.blendFile"),
    (text(train=A), "spec.data.train: data.sources names the data too"),
    (text(blendFile="/a"), "spec.data.blendFile: data.sources names the data too"),
    (text(sources=[], test=A), "spec.data.train: it is required beside data.test"),
    (text(sources=[], train=A, split=[1, 1, 1]), "spec.data.split: with data.train each split"),
    (text(sources=[], blendFile="/a.json", split=[1, 1, 1]), "spec.data.split: with data.blendFile each"),
    (text(sources=[], train=A, validation=[{}]), "spec.data.validation[0]: it needs either"),
    (text(format="indexed", sources=[{"sample": "pydoc"}]), "spec.data.sources[0].sample: it is text"),
    (text(sources=[], train=A) | {"evaluation": {"testBatches": 1}}, "spec.evaluation.testBatches: "),
    *(
        (
            text(format=kind, sources=[], train=[{"path": "/b"}, trained], **{split: [held_out]}),
            f"spec.data.{split}[0]: it shares data with data.train[1]",
        )
        for kind, split, trained, held_out in [
            ("text", "validation", {"path": "/a/"}, {"path": "/c/../a"}),
            ("text", "validation", {"path": "/a"}, {"path": "/a/x/y.txt"}),
            ("text", "test", {"path": "/a/y.txt"}, {"path": "/a"}),
            ("text", "test", {"sample": "pydoc"}, {"sample": "pydoc"}),
            ("indexed", "test", {"path": "/a.bin"}, {"path": "/a"}),
        ]
    ),
    (text(tokenizer={"type": "bytes", "lowercase": True}), "spec.data.tokenizer.lowercase: "),
    (tiny(data={"tokenizer": {"documentEnd": "</s>"}}), "spec.data.tokenizer.documentEnd: type none has no"),
    (
        text(tokenizer={"type": "bytes", "documentEnd": "none"}) | EOD,
        "spec.megatron.dataset.eod_mask_loss: no token is known to end a document",
    ),
    (bert(data={"format": "indexed", "sources": A}), "spec.data.tokenizer.type: BERT masks whole words"),
    (bert(training={"sequenceLength": 4}), "spec.training.sequenceLength: it leaves BERT no room"),
    (bert(**EOD), "spec.megatron.dataset.eod_mask_loss: the bert family's data has no such setting"),
    (tiny(**EOD), "spec.megatron.dataset.eod_mask_loss: no token is known to end a document"),
    (tiny(megatron={"dataset": {"eod_mask_loss": 1}}), "spec.megatron.dataset.eod_mask_loss: 1 is not"),
    (
        bert(megatron={"dataset": {"masking_probability": 15}}),
        "spec.megatron.dataset.masking_probability: 15",
    ),
    (tiny(data={"sources": [{"path": "/a"}]}), "spec.data.format: mock would ignore data.sources"),
    (text(sources=[{"path": "/a/**/../b"}]), "spec.data.sources[0].path: it has .. after a wildcard"),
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
