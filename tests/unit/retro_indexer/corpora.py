"""Corpora on a few topics, and an encoder for them that needs neither torch nor a download."""

import json
import zlib
from functools import cache

import numpy as np

from kubetron.recipe.tool_requests import RetroIndexRequest
from kubetron_trainer.families.retro.index import open_index, read_manifest
from kubetron_trainer.families.retro.indexer.build import build_index
from kubetron_trainer.families.retro.indexer.embedding import SentenceEncoder

WIDTH, CHUNK_SIZE, WORD_LENGTH = 32, 32, 4


@cache
def _vector(word):
    return np.random.default_rng(zlib.crc32(word.encode())).standard_normal(WIDTH, np.float32)


def embed(texts):
    """A bag of words."""
    sums = np.array([sum(map(_vector, text.split() or [""])) for text in texts])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def document(topic, chunks, random):
    """With its end, exactly so many chunks of bytes."""
    words = 10 * topic + random.integers(10, size=chunks * CHUNK_SIZE // WORD_LENGTH)
    return " ".join(f"{word:03}" for word in words)


def write_corpus(folder, lengths, topics=20):
    random = np.random.default_rng(0)
    return write_texts(folder, [document(at % topics, chunks, random) for at, chunks in enumerate(lengths)])


def write_texts(folder, texts):
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder / "corpus.jsonl"


def index(corpus, output, embed=embed, weights="first", **changes):
    settings = {
        "output": str(output),
        "tokenizer": {"type": "bytes"},
        "textField": "text",
        "encoder": "words",
        "chunkSize": CHUNK_SIZE,
        "neighbors": 4,
        "trainingShare": 1.0,
        "search": "auto",
        "probes": 4,
        "batchSize": 8,
        "device": None,
        "overwrite": False,
    }
    inputs, encoder = corpus if isinstance(corpus, list) else [corpus], SentenceEncoder(embed, WIDTH, weights)
    return build_index(inputs, RetroIndexRequest.model_validate(settings | changes), lambda _: encoder)


def read_index(folder):
    """The chunks, the document of each, and their neighbors."""
    corpus = open_index(folder, read_manifest(folder))
    documents = np.array([corpus.text.document_of(chunk) for chunk in range(corpus.text.count)])
    return corpus.text, documents, corpus.neighbors.read().reshape(corpus.text.count, -1)


def written(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}
