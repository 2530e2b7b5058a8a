"""The sentence encoder that embeds each chunk, and the text that it reads for the chunk."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders

from kubetron.huggingface.hub import is_local
from kubetron.recipe.tool_requests import RetroIndexRequest
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.tokenizer import TextTokenizer

# Training never decodes, so these two types are loaded without one.
DECODERS = {"gpt2": decoders.ByteLevel, "wordpiece": decoders.WordPiece}

type Vectors = NDArray[np.float32]
"""Each of length 1, so that the inner product is the cosine."""


@dataclass(frozen=True)
class SentenceEncoder:
    """A model that embeds texts as vectors of `width` numbers."""

    embed: Callable[[list[str]], Vectors]
    width: int
    digest: str
    """Of its weights, since what a name stands for can change."""


def load_encoder(settings: RetroIndexRequest) -> SentenceEncoder:
    """Loads the sentence-transformers model that `--encoder` names."""
    name = settings.encoder
    if is_local(name) and not Path(name).is_dir():
        raise bad_data(f"--encoder: {name} is not a folder; give a hub id, or the folder of a saved model")
    import torch
    from sentence_transformers import SentenceTransformer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    try:
        model = SentenceTransformer(name, device="cpu")
    except Exception as error:  # of the hub, of transformers, or of any of the model's files
        raise bad_data(
            f"--encoder: cannot load {name} ({_brief(error)}); "
            "give the hub id or the folder of a model for sentence-transformers"
        ) from error
    digest = sha256()
    for _, weights in sorted(model.state_dict().items()):
        digest.update(weights.flatten().view(torch.uint8).numpy())
    device = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")

    def embed(texts: list[str]) -> Vectors:
        try:
            vectors: Vectors = model.encode(
                texts, batch_size=settings.batch_size, device=device, normalize_embeddings=True
            )
        except (RuntimeError, AssertionError) as error:  # the second, from a torch without CUDA
            raise bad_data(
                f"{name} fails on {device} ({_brief(error)}); check --device, or lower --batch-size"
            ) from error
        if not np.isfinite(vectors).all():
            raise bad_data(f"--encoder: {name} gives numbers that are not finite; use another")
        return vectors

    return SentenceEncoder(embed, embed(["a"]).shape[1], digest.hexdigest()[:16])


def decoder_of(tokenizer: TextTokenizer, kind: str) -> Callable[[list[list[int]]], list[str]]:
    """A function from chunks of ids to their text.

    A chunk's text comes from its own tokens alone, so its neighbors can tell nothing of later ones.
    """
    backend = tokenizer.backend and tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    if backend and kind in DECODERS:
        backend.decoder = DECODERS[kind]()
    delimiters = (*tokenizer.start_of_document, tokenizer.end_of_document)

    def decode(chunks: list[list[int]]) -> list[str]:
        chunks = [[token for token in ids if token not in delimiters] for ids in chunks]
        return (
            backend.decode_batch(chunks)
            if backend
            else [bytes(ids).decode(errors="ignore") for ids in chunks]
        )

    return decode


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
