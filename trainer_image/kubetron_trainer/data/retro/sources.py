"""Opens each source of `format: retro`, and checks that it suits the recipe."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kubetron.recipe.schema import data
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.blend_file import Entry
from kubetron_trainer.data.retro.chunks import Corpus
from kubetron_trainer.data.retro.index import MANIFEST, Manifest, open_index, read_manifest
from kubetron_trainer.data.retro.nemo import open_nemo
from kubetron_trainer.data.samples import bad_data
from kubetron_trainer.data.stamps import probe
from kubetron_trainer.data.token_files import checked_ids, prefix_of
from kubetron_trainer.data.tokenizer_files import is_local
from kubetron_trainer.data.tokenizers import tokenizer_for


class Opened(NamedTuple):
    entry: Entry
    corpus: Corpus
    manifest: Manifest | None
    """None for NeMo's files."""


def open_source(entry: Entry, recipe: Recipe) -> Opened:
    source, path = entry.source, entry.source.path or ""
    try:
        if source.knn_map and source.retrieval_set:
            opened = Opened(entry, open_nemo(path, source.knn_map, source.retrieval_set), None)
        else:
            manifest = read_manifest(_folder_of(entry))
            opened = Opened(entry, open_index(Path(path), manifest), manifest)
        _ensure_suits(opened, recipe)
    except OSError as error:
        raise bad_data(
            f"{entry.field}: cannot read {error.filename} ({error.strerror}); "
            "check the path, and that `volumes` mounts it"
        ) from error
    return opened


def _folder_of(entry: Entry) -> Path:
    path = Path(entry.source.path or "")
    if (path / MANIFEST).exists():
        return path
    if Path(f"{prefix_of(str(path))}.idx").exists():
        raise bad_data(
            f"{entry.field}: {path} is a .bin and .idx pair; if it is NeMo's, list it in data.sources "
            "with its knnMap and retrievalSet"
        )
    path.stat()
    raise bad_data(
        f"{entry.field}: {path} is not a finished index; give the --output of `kubetron data retro-index`, "
        "and run that command again if it was interrupted"
    )


def _ensure_suits(opened: Opened, recipe: Recipe) -> None:
    (entry, corpus, manifest), model = opened, recipe.model
    name = f"{entry.field}: {entry.source.path}"
    if manifest and manifest.vocab_size > model.vocab_size:
        raise bad_data(
            f"{name} was made with a tokenizer of {manifest.vocab_size} tokens, and model.vocabSize is "
            f"{model.vocab_size}; raise that, or index the text with the model's tokenizer"
        )
    if corpus.width < model.retro.neighbors:
        raise bad_data(
            f"{name} has {corpus.width} neighbors for each chunk, and model.retro.neighbors is "
            f"{model.retro.neighbors}; lower that, or index the text with more"
        )
    for chunks in dict.fromkeys((corpus.text, corpus.database)):
        path = chunks.tokens.file.path
        if chunks.size != model.retro.chunk_size:
            raise bad_data(
                f"{entry.field}: {path} has chunks of {chunks.size} tokens, and model.retro.chunkSize is "
                f"{model.retro.chunk_size}; set that to {chunks.size}, or index the text again"
            )
        some = np.frombuffer(probe(path), chunks.tokens.dtype)
        checked_ids(some if chunks.padding is None else some[some != chunks.padding], model.vocab_size, path)


def shared_vocabulary(sources: Iterable[Opened], recipe: Recipe) -> str:
    """The one that all indexes and the recipe have. Empty if only NeMo's files are read, which name none."""
    known = [(each.entry, each.manifest) for each in sources if each.manifest]
    if not known:
        return ""
    (first_entry, first), chosen = known[0], recipe.data.tokenizer
    vocabulary, owner = first.origin.vocabulary, f"{first_entry.source.path} with {_named(first.tokenizer)}"
    # The same name on the hub is taken on trust, so that a cluster with no way there can train.
    is_trusted = chosen == first.tokenizer and not is_local(chosen.path or "")
    if chosen.type != "none" and not is_trusted and (tokenizer := tokenizer_for(recipe)):
        vocabulary, owner = tokenizer.vocabulary(), f"data.tokenizer is {_named(chosen)}"
    for entry, manifest in known:
        if manifest.origin.vocabulary != vocabulary:
            raise bad_data(
                f"{entry.field}: {entry.source.path} was indexed with {_named(manifest.tokenizer)}, and "
                f"{owner}, which has another vocabulary; use one tokenizer for both"
            )
    return vocabulary


def _named(tokenizer: data.Tokenizer) -> str:
    return f"{tokenizer.type} ({tokenizer.path})" if tokenizer.path else tokenizer.type
