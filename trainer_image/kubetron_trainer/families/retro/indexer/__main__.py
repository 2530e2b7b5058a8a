"""`kubetron data retro-index`: finds the neighbors of each chunk of a corpus."""

import os
import sys
from typing import TextIO

from kubetron.recipe.tool_requests import RetroIndexRequest
from kubetron_trainer.data.prepare import exit_on_errors, urls_of_a_command
from kubetron_trainer.families.retro.index import IndexManifest
from kubetron_trainer.families.retro.indexer.build import build_index
from kubetron_trainer.families.retro.indexer.embedding import load_encoder


def _summary(output: str, manifest: IndexManifest) -> str:
    contents, places = manifest.contents, manifest.contents.chunks * manifest.origin.neighbors
    search = (
        "exact search" if manifest.recall is None else f"approximate search, recall {manifest.recall:.2f}"
    )
    missing = f", {manifest.missing:,} of {places:,} not found" if manifest.missing else ""
    return (
        f"{output}: {contents.documents:,} documents, {contents.tokens:,} tokens, {contents.chunks:,} chunks "
        f"with {manifest.origin.neighbors} neighbors each ({search}{missing})"
    )


def _take_standard_output() -> TextIO:
    """Keeps standard output for the result. Faiss prints a line from C whenever a file of its grows."""
    ours = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return ours


def main() -> None:
    result = _take_standard_output()
    settings = RetroIndexRequest.model_validate_json(sys.argv[1])
    with (
        exit_on_errors(settings.output, interrupted="interrupted; the same command goes on from here"),
        urls_of_a_command() as remote,
    ):
        manifest = build_index(sys.argv[2:], settings, load_encoder, remote)
    print(_summary(settings.output, manifest), file=result, flush=True)


if __name__ == "__main__":
    main()
