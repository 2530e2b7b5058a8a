"""An interrupted command goes on to the same files, and never mixes two sets of inputs."""

import shutil
from itertools import count
from types import SimpleNamespace

import pytest

from kubetron_trainer.errors import TrainingError
from kubetron_trainer.families.retro.indexer import search, workspace
from kubetron_trainer.families.retro.indexer.workspace import lock_workspace
from kubetron_trainer.storage import atomic
from tests.unit.retro_indexer.corpora import embed, index, write_corpus, write_texts, written


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "BLOCK", 64)
    monkeypatch.setattr(workspace, "SAVE_SECONDS", 0)
    monkeypatch.setattr(search, "LIST_CHUNKS", 16)
    return write_corpus(tmp_path, [5] * 30)


def interrupting(function, at):
    calls = count()

    def call(*arguments, **options):
        if next(calls) == at:
            raise KeyboardInterrupt
        return function(*arguments, **options)

    return call


def interrupt(corpus, output, **changes):
    """After one block of embeddings."""
    with pytest.raises(KeyboardInterrupt):
        index(corpus, output, interrupting(embed, 1), **changes)


@pytest.mark.parametrize("search", ["exact", "approximate"])
def test_an_interruption_at_any_write_ends_in_the_same_files(search, corpus, tmp_path, monkeypatch):
    index(corpus, tmp_path / "whole", search=search)
    for write in count():
        output, embedded = tmp_path / str(write), []
        spy = lambda texts, embedded=embedded: embedded.extend(texts) or embed(texts)  # noqa: E731
        monkeypatch.setattr(atomic, "sync", interrupting(lambda path: None, write))
        try:
            index(corpus, output, spy, search=search)
            break
        except KeyboardInterrupt:
            index(corpus, output, spy, search=search)
        assert written(output) == written(tmp_path / "whole"), write
        assert len(embedded) <= 150 + workspace.BLOCK
    assert write > 25


@pytest.mark.parametrize("tail", [b"\xff" * 999, None])
def test_rows_that_a_power_cut_left_torn_or_lost_are_made_again(tail, corpus, tmp_path):
    index(corpus, tmp_path / "whole")
    interrupt(corpus, tmp_path / "out")
    path = tmp_path / "out/.work/embeddings.bin"
    path.write_bytes(path.read_bytes() + tail if tail else b"")
    index(corpus, tmp_path / "out")
    assert written(tmp_path / "out") == written(tmp_path / "whole")


CHANGES = {
    "--chunk-size, which was 32": {"chunkSize": 16},
    "--neighbors, which was 4": {"neighbors": 2},
    "--split": {"trainingShare": 0.9},
    "--encoder, which was words": {"encoder": "other"},
    "the encoder's weights": {"weights": "second"},
    "--search, which was auto": {"search": "approximate"},
}


@pytest.mark.parametrize("words", CHANGES)
@pytest.mark.parametrize(("start", "what"), [(interrupt, "unfinished work"), (index, "an index")])
def test_other_settings_are_refused_unless_they_overwrite(words, start, what, corpus, tmp_path):
    start(corpus, tmp_path / "out")
    before = written(tmp_path / "out")
    with pytest.raises(TrainingError, match=f"holds {what} that differs in {words};"):
        index(corpus, tmp_path / "out", **CHANGES[words])
    assert written(tmp_path / "out") == before
    index(corpus, tmp_path / "out", overwrite=True, **CHANGES[words])
    index(corpus, tmp_path / "fresh", **CHANGES[words])
    assert written(tmp_path / "out") == written(tmp_path / "fresh")


def test_another_case_is_another_tokenizer(corpus, tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\nWord\n")
    wordpiece = {"type": "wordpiece", "path": str(tmp_path / "vocab.txt")}
    index(corpus, tmp_path / "out", tokenizer=wordpiece | {"lowercase": False})
    index(corpus, tmp_path / "out", tokenizer=wordpiece)  # which its capitals imply
    with pytest.raises(TrainingError, match="differs in --lowercase or --cased;"):
        index(corpus, tmp_path / "out", tokenizer=wordpiece | {"lowercase": True})


def test_a_copy_of_the_text_resumes_and_one_other_letter_does_not(corpus, tmp_path, capsys):
    interrupt(corpus, tmp_path / "out")
    shutil.copy(corpus, tmp_path / "copy.jsonl")
    corpus.write_text(corpus.read_text().replace("0", "1", 1))
    with pytest.raises(TrainingError, match="differs in the text of the inputs"):
        index(corpus, tmp_path / "out")
    index(tmp_path / "copy.jsonl", tmp_path / "out")
    assert "embedding: resumed at 43%" in capsys.readouterr().err


def test_more_probes_repeat_only_the_search(corpus, tmp_path, monkeypatch):
    index(corpus, tmp_path / "whole", search="approximate", probes=8)
    with monkeypatch.context() as patch:
        patch.setattr("kubetron_trainer.families.retro.indexer.build.IndexManifest", interrupting(None, 0))
        with pytest.raises(KeyboardInterrupt):
            index(corpus, tmp_path / "out", search="approximate", probes=1)
    index(corpus, tmp_path / "out", embed=None, search="approximate", probes=8)
    assert written(tmp_path / "out") == written(tmp_path / "whole")


def test_an_index_stays_whole_until_the_one_that_overwrites_it_is_done(corpus, tmp_path):
    index(corpus, tmp_path / "out")
    before = written(tmp_path / "out")
    interrupt(corpus, tmp_path / "out", overwrite=True, neighbors=2)
    assert written(tmp_path / "out") == before | {".work": False}


def test_a_repaired_record_needs_no_overwrite(tmp_path):
    with pytest.raises(TrainingError, match="line 2: 'text' is 7"):
        index(write_texts(tmp_path, ["a", 7]), tmp_path / "out")
    assert index(write_texts(tmp_path, ["a", "7"]), tmp_path / "out").contents.documents == 2


def test_a_disk_too_full_for_the_lists_is_named_and_nothing_is_lost(corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=99))
        with pytest.raises(TrainingError, match="lacks room for 7,200 bytes"):
            index(corpus, tmp_path / "out", search="approximate")
    assert index(corpus, tmp_path / "out", embed=None, search="approximate").contents.chunks == 150


def test_a_folder_that_is_in_other_use_is_left_alone(corpus, tmp_path):
    with pytest.raises(TrainingError, match="holds other files"):
        index(corpus, tmp_path, overwrite=True)
    with pytest.raises(TrainingError, match="lies in the input"):
        index(tmp_path, tmp_path / "out")
    with lock_workspace(tmp_path / "out"), pytest.raises(TrainingError, match="another command is writing"):
        index(corpus, tmp_path / "out")
