"""The format `retro` with `data.retroIndex`: sources of text, which are indexed into a cache."""

import re
import shutil
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from kubetron.huggingface.hub import Repository, is_local
from kubetron.recipe.schema.data import Source
from kubetron.recipe.tool_requests import RetroIndexRequest
from kubetron.report import Activity, Cause
from kubetron_trainer import hub
from kubetron_trainer.data.indexed_writer import PassageEncoder
from kubetron_trainer.data.parallel import usable_cores
from kubetron_trainer.data.parts.digests import FileVersion
from kubetron_trainer.data.parts.tasks import FileTask, share
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.sources import SourceEntry, open_source
from kubetron_trainer.data.tokenizer import TextTokenizer, tokenizer_for
from kubetron_trainer.data.types import Splits
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.families.retro.builder import RetroSplitBuilder
from kubetron_trainer.storage import atomic

INDEX_VERSION = 1  # part of each key: raise it when the same text would give another index
USUAL_NEIGHBORS = 8
BATCH_SIZE = 64
BYTES_A_SECOND = 1e4  # of a small encoder on one core
# The indexer names the command's options, which a recipe does not have.
_FIELDS = {
    "--encoder": "data.retroIndex.encoder",
    "--split": "data.split",
    "check --device, or lower --batch-size": "check data.retroIndex.encoder",
}


class RetroTextSplitBuilder(RetroSplitBuilder):
    """Indexes each source as `kubetron data retro-index` would, and then reads that index."""

    @staticmethod
    def mapped_files(entry: SourceEntry) -> list[Path]:
        return []

    def build(self) -> Splits:
        return replace(super().build(), documents=self._tokenizer.documents())

    def as_indexes(self, entries: list[SourceEntry]) -> list[SourceEntry]:
        readers, self._tokenizer = list(map(open_source, entries)), tokenizer_for(self.recipe)
        requests, folders = list(map(self._request_for, entries)), []
        cores = self.ctx.stage.workers if self.ctx.stage else usable_cores()
        tasks = []
        with atomic.writing(self.tokens.shared or self.tokens.own):
            for reader, request in zip(readers, requests, strict=True):
                versions = [FileVersion.of(file) for file in reader.files if isinstance(file, Path)]
                (folder,) = self.tokens.folders_of([reader], self._settings(request), self._tokenizer)
                folder.parent.mkdir(parents=True, exist_ok=True)
                make = partial(
                    _index, reader, versions, self._tokenizer, request, folder, cores // len(entries)
                )
                tasks.append(FileTask(folder, make, reader.size, BYTES_A_SECOND))
                folders.append(folder)
            share(tasks, Activity.PREPARING_DATA, self.ctx.stage)
        if self.ctx.stage:
            self.ctx.stage.after_tokenizing()
        return [each._replace(source=Source(path=str(at))) for each, at in zip(entries, folders, strict=True)]

    def _request_for(self, entry: SourceEntry) -> RetroIndexRequest:
        data, retro = self.recipe.data, self.recipe.model.retro
        assert data.retro_index
        values = data.retro_index.to_json() | {
            "output": "",
            "tokenizer": data.tokenizer,
            "textField": data.text_field,
            "chunkSize": retro.chunk_size,
            "neighbors": data.retro_index.neighbors or max(USUAL_NEIGHBORS, 2 * retro.neighbors),
            "trainingShare": entry.split[0] / sum(entry.split) if entry.split else 1,
            "batchSize": BATCH_SIZE,
            "device": "cpu",
            "overwrite": True,
        }
        return RetroIndexRequest.model_validate(values)

    def _settings(self, request: RetroIndexRequest) -> list[object]:
        files = sorted(Path(request.encoder).absolute().rglob("*")) if is_local(request.encoder) else []
        encoder = [FileVersion.of(file)[:3] for file in files if file.is_file()]
        tokens = PassageEncoder(self._tokenizer, sentences=False).identity()
        return [INDEX_VERSION, *tokens, encoder, request.model_dump(exclude={"tokenizer"})]


def _index(
    reader: SourceReader,
    versions: list[FileVersion],
    tokenizer: TextTokenizer,
    request: RetroIndexRequest,
    folder: Path,
    threads: int,
) -> None:
    """Work is written in place, so where a stale process still has its lock, this one begins beside it."""
    if not (find_spec("faiss") and find_spec("sentence_transformers")):
        message = (
            "data.retroIndex needs Faiss and sentence-transformers; install Kubetron with its retro extra"
        )
        raise TrainingError(Cause.BAD_CONFIGURATION, message)
    from kubetron_trainer.families.retro.indexer.build import index_sources, using_threads
    from kubetron_trainer.families.retro.indexer.embedding import load_encoder
    from kubetron_trainer.families.retro.indexer.workspace import WorkspaceBusyError

    if not is_local(request.encoder):
        with hub.wrap_errors(_FIELDS["--encoder"]):  # the library would not wait for a hub that is busy
            hub.patiently(partial(Repository.on_hub, request.encoder, None, None))
    for number in count():
        work = folder.with_name(f".{folder.name}.parts-{number}")
        try:
            with using_threads(max(1, threads)):
                index_sources(
                    [reader], tokenizer, request.model_copy(update={"output": str(work)}), load_encoder
                )
            break
        except WorkspaceBusyError:
            continue
        except TrainingError as error:
            message = re.sub("|".join(_FIELDS), lambda option: _FIELDS[option[0]], str(error))
            raise TrainingError(error.cause, f"{reader.path}: {message}", is_final=error.is_final) from None
    try:
        for version in versions:
            version.ensure_current()
        atomic.publish(work, folder, replace=False)
    finally:
        shutil.rmtree(work, ignore_errors=True)
