"""The time of `kubetron data retro-index` on a corpus, and on ten times as much, stage by stage.

The default encoder is a bag of words. It is far quicker than a real one, so it cannot hide a slow search.
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from kubetron.recipe.tool_requests import RetroIndexRequest
from kubetron_trainer.families.retro.indexer import build, search, workspace
from kubetron_trainer.families.retro.indexer.embedding import load_encoder

CHUNK_SIZE, WIDTH, MEGABYTE = 64, 384, 10**6


def write_models(folder: Path) -> None:
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(topics.values(), 8000, show_progress=False, special_tokens=["<|endoftext|>"])
    trained.save_model(str(folder))
    torch.manual_seed(0)
    words = StaticEmbedding(Tokenizer.from_str(trained.to_str()), embedding_dim=WIDTH)
    SentenceTransformer(modules=[words]).save(str(folder / "encoder"), create_model_card=False)


def write_text(path: Path, chunks: int) -> None:
    """Each document is words drawn from one stretch of Python's language reference, so no two are equal."""
    words, random = re.findall("[a-z]{4,}", " ".join(topics.values())), np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(chunks // 20):
            drawn = random.integers(len(words) - 200) + random.integers(200, size=19 * CHUNK_SIZE)
            file.write(json.dumps({"text": " ".join(words[at] for at in drawn)}) + "\n")


def measure(corpus: Path, settings: RetroIndexRequest) -> tuple[Counter, object, float]:
    """CPU seconds by stage, the manifest, and the most memory that was added to that of the encoder."""
    seconds, encoder, process = Counter(), load_encoder(settings), psutil.Process()

    @contextmanager
    def timed(stage, *_):
        began = time.process_time()
        yield lambda amount: None
        seconds[stage] += time.process_time() - began

    def memory() -> int:
        used = process.memory_info()
        return used.rss - used.shared  # without mapped files, which the kernel can take back

    def watch() -> None:
        while True:
            used.append(memory())
            time.sleep(0.1)

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Faiss prints as its files grow
    search.show_progress = workspace.show_progress = build.show_progress = timed
    used = [memory()]
    threading.Thread(target=watch, daemon=True).start()
    with timed("all"):
        manifest = build.build_index([corpus], settings, lambda _: encoder)
    return seconds, manifest, (max(used) - used[0]) / MEGABYTE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=10_000, help="about so many in the smaller corpus")
    parser.add_argument("--encoder", help="a hub id or a folder")
    parser.add_argument("--search", default="approximate", choices=["auto", "exact", "approximate"])
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # threads that spin count as work
    results = []
    with tempfile.TemporaryDirectory() as name:
        write_models(folder := Path(name))
        for chunks in (arguments.chunks, 10 * arguments.chunks):
            write_text(corpus := folder / f"{chunks}.jsonl", chunks)
            settings = RetroIndexRequest(
                output=str(folder / str(chunks)),
                tokenizer={"type": "gpt2", "path": name},
                textField="text",
                encoder=arguments.encoder or str(folder / "encoder"),
                chunkSize=CHUNK_SIZE,
                neighbors=8,
                trainingShare=0.98,
                search=arguments.search,
                probes=32,
                batchSize=64,
                device=None,
                overwrite=False,
            )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results.append(pool.submit(measure, corpus, settings).result())
    (small, *_), (large, *_) = results
    for stage in large:
        ratio = f"{large[stage] / small[stage]:.1f}x" if small[stage] else ""
        print(f"{stage:<12}{small[stage]:8.1f} s{large[stage]:8.1f} s{ratio:>8}")
    for _, manifest, megabytes in results:
        print(f"{manifest.contents.chunks:,} chunks: recall {manifest.recall or 1:.2f}, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
