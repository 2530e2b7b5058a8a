"""Which chunks become neighbors."""

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer

from kubetron_trainer.data.readers import records
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.families.retro.indexer import search
from tests.support.vocabulary import write_wordpiece
from tests.unit.retro_indexer.corpora import embed, index, read_index, write_corpus, write_texts

both_searches = pytest.mark.parametrize("search", ["exact", "approximate"])


@pytest.fixture(autouse=True)
def _short_lists(monkeypatch):
    monkeypatch.setattr(search, "LIST_CHUNKS", 32)


def scores_of(folder):
    """Of each chunk's neighbors, and of those that comparing all pairs finds."""
    chunks, documents, neighbors = read_index(folder)
    ids = [chunks.starting_at(chunk, chunks.size) for chunk in range(chunks.count)]
    vectors = embed([bytes(each[each < 256].tolist()).decode() for each in ids])
    scores = np.where(documents[:, None] == documents, -np.inf, vectors @ vectors.T)
    return np.take_along_axis(scores, neighbors, 1), -np.sort(-scores)[:, : neighbors.shape[1]]


def test_an_exact_search_finds_the_nearest_chunks_of_other_documents_in_order(tmp_path):
    manifest = index(write_corpus(tmp_path, [1, 7, 30] * 40), tmp_path / "out")
    found, true = scores_of(tmp_path / "out")
    assert np.abs(found - true).max() < 2e-3  # embeddings are kept in 16 bits
    assert (manifest.recall, manifest.missing, manifest.contents.chunks) == (None, 0, 1520)


def test_the_reported_recall_is_the_true_one_and_rises_with_the_probes(tmp_path, capsys):
    corpus, recalls = write_corpus(tmp_path, [10] * 200), []
    for probes in (1, 16):
        manifest = index(corpus, tmp_path / str(probes), search="approximate", probes=probes)
        found, true = scores_of(tmp_path / str(probes))
        assert manifest.recall == pytest.approx((found >= true[:, -1:] - 1e-4).mean(), abs=0.04)
        recalls.append(manifest.recall)
    assert recalls[0] < 0.8 < 0.95 < recalls[1]
    assert "measuring: 100%" in capsys.readouterr().err


def test_a_large_corpus_is_searched_approximately_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr("kubetron_trainer.families.retro.indexer.build.EXACT_CHUNKS", 99)
    assert index(write_corpus(tmp_path, [10] * 10), tmp_path / "out").probes == 4


@both_searches
def test_a_document_that_fills_all_its_near_lists_still_gets_neighbors_from_others(search, tmp_path):
    index(write_corpus(tmp_path, [5, 1200, 5, 5]), tmp_path / "out", search=search)
    _, documents, neighbors = read_index(tmp_path / "out")
    assert neighbors.min() >= 0
    assert (documents[neighbors] != documents[:, None]).all()


@both_searches
def test_many_copies_of_one_chunk_find_each_other(search, tmp_path):
    assert not index(write_texts(tmp_path, ["same"] * 1500), tmp_path / "out", search=search).missing
    _, documents, neighbors = read_index(tmp_path / "out")
    assert (neighbors != documents[:, None]).all()


def test_a_plain_file_is_one_document_however_many_passages_it_is_read_in(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "PASSAGE_CHARACTERS", 50)
    (tmp_path / "long.txt").write_text("to be or not to be\n" * 100)
    (tmp_path / "short.txt").write_text("alas")
    manifest = index([tmp_path / "long.txt", tmp_path / "short.txt"], tmp_path / "out")
    chunks, _, neighbors = read_index(tmp_path / "out")
    assert chunks.read(0, 0, 2000).tolist() == [*b"to be or not to be\n" * 100, 256]
    assert neighbors[:-1].tolist() == [[60, -1, -1, -1]] * 60
    assert manifest.missing == 180


@both_searches
def test_held_out_documents_have_neighbors_and_are_none(search, tmp_path):
    index(write_corpus(tmp_path, [5] * 100), tmp_path / "out", search=search, trainingShare=0.8)
    _, documents, neighbors = read_index(tmp_path / "out")
    assert (neighbors.min(), documents[neighbors].max()) == (0, 79)


def test_the_encoder_reads_each_chunks_own_text_with_any_tokenizer(tmp_path):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(["the café"] * 9, show_progress=False, special_tokens=["<|endoftext|>"])
    trained.save_model(str(tmp_path))
    corpus = write_texts(tmp_path, ["the café the", "the zq"])
    for tokenizer, size, texts in (
        ({"type": "gpt2", "path": str(tmp_path)}, 2, ["the café", " the", "", "the ", "zq", ""]),
        (write_wordpiece(tmp_path), 8, ["the cafe the", "the zq"]),
        ({"type": "bytes"}, 8, ["the caf", " the", "the zq"]),
    ):
        seen = []
        spy = lambda some, seen=seen: seen.extend(some) or embed(some)  # noqa: E731
        index(corpus, tmp_path / tokenizer["type"], spy, tokenizer=tokenizer, chunkSize=size)
        assert seen == texts


@pytest.mark.parametrize(
    ("lengths", "share", "words"), [([9], 1.0, "is one document"), ([9, 9], 0.5, "--split leaves 1 of 2")]
)
def test_a_corpus_with_nothing_to_retrieve_is_refused(lengths, share, words, tmp_path):
    with pytest.raises(TrainingError, match=words):
        index(write_corpus(tmp_path, lengths), tmp_path / "out", trainingShare=share)


def test_a_file_that_is_named_twice_would_retrieve_itself_and_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(corpus := write_corpus(tmp_path, [2, 2]))
    with pytest.raises(TrainingError, match="link is among the inputs twice"):
        index([corpus, tmp_path / "link"], tmp_path / "out")
