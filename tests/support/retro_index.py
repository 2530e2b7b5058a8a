"""RETRO's data with neighbors of the test's own choice, so that no encoder is needed."""

import numpy as np

from kubetron.recipe.schema import data
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.families.retro import index


def write_index(folder, documents, neighbors, chunk_size, vocab_size=200):
    """Returns the source for a recipe, whose tokenizer may be `none`.

    `documents` are lists of ids. Each has ceil(length / chunk_size) chunks, numbered through all of them.
    `neighbors` has a row of chunk numbers for each chunk, with -1 for none.
    """
    folder.mkdir(parents=True, exist_ok=True)
    contents = index.write_chunks(((list(ids), True) for ids in documents), folder, "uint16", chunk_size)
    rows = np.array(neighbors, index.NUMBER).reshape(contents.chunks, -1)
    rows.tofile(folder / index.NEIGHBORS)
    origin = index.IndexOrigin(
        text_digest="",
        text_field="text",
        vocabulary=TextTokenizer().vocabulary(),
        chunk_size=chunk_size,
        neighbors=rows.shape[1],
        training_share=1,
        encoder="none",
        encoder_digest="",
        search="exact",
    )
    manifest = index.IndexManifest(
        origin=origin, contents=contents, tokenizer=data.Tokenizer(type="bytes"), vocab_size=vocab_size
    )
    (folder / index.MANIFEST).write_text(manifest.model_dump_json(by_alias=True))
    return {"path": str(folder)}
