"""Turns text into tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from kubetron.recipe.data import BYTES_VOCAB_SIZE
from kubetron.recipe.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.assignment import TrainingError


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[list[str]], Sequence[Sequence[int]]]
    size: int
    end_of_document: int
    fingerprint: str


BYTES = Tokenizer(
    encode=lambda texts: [list(text.encode()) for text in texts],
    size=BYTES_VOCAB_SIZE,
    end_of_document=BYTES_VOCAB_SIZE - 1,
    fingerprint="bytes",
)


def load_tokenizer(recipe: Recipe) -> Tokenizer:
    chosen = recipe.data.tokenizer
    if chosen.type == "bytes":
        tokenizer = BYTES
    elif chosen.type == "huggingface" and chosen.path:
        tokenizer = _from_hugging_face(chosen.path)
    else:
        raise _refusal("data.tokenizer: text needs one; use type bytes, or huggingface with a path")
    if tokenizer.size > recipe.model.vocab_size:
        raise _refusal(
            f"data.tokenizer has {tokenizer.size} tokens, and model.vocabSize is {recipe.model.vocab_size}; "
            f"raise model.vocabSize to {tokenizer.size}, or use the model's own tokenizer"
        )
    return tokenizer


def _from_hugging_face(path: str) -> Tokenizer:
    from transformers import AutoTokenizer  # seconds of importing, which only this type needs

    if Path(path).is_absolute() and not Path(path).is_dir():
        raise _refusal(f"data.tokenizer.path: there is no folder {path}; check the path and `volumes`")
    try:
        loaded = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _refusal(
            f"data.tokenizer.path: cannot load {path} ({' '.join(str(error).split())[:400]}); "
            "check the id or folder, and for a gated repository set huggingface.tokenSecretRef"
        ) from error
    if loaded.eos_token_id is None:
        raise _refusal(
            f"data.tokenizer.path: {path} has no token to end a document with; "
            "set eos_token in its tokenizer_config.json"
        )
    vocabulary = loaded.get_vocab()
    rules = loaded.backend_tokenizer.to_str() if loaded.is_fast else repr(sorted(vocabulary.items()))
    return Tokenizer(
        # Not verbose: it would warn that a document is longer than its model's context.
        encode=lambda texts: loaded(texts, add_special_tokens=False, verbose=False)["input_ids"],
        size=max(vocabulary.values()) + 1,
        end_of_document=loaded.eos_token_id,
        fingerprint=sha256(f"{loaded.eos_token_id} {rules}".encode()).hexdigest(),
    )


def _refusal(message: str) -> TrainingError:
    return TrainingError(Cause.BAD_CONFIGURATION, message)
