"""The `retro` format, from an index or NeMo's files to the samples that a step reads."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from kubetron.report import Cause
from tests.support.nemo_files import write_map, write_set
from tests.support.retro_index import write_index
from tests.support.vocabulary import write_wordpiece
from tests.training.harness import RankError, difference, in_worker, recipe_of, run
from tests.training.test_text import described, open_here

SIZE, PADDING = 4, 200
MODEL = {
    "family": "retro",
    "layers": 2,
    "kvHeads": 4,
    "retro": {"chunkSize": SIZE, "encoderLayers": 1, "decoderCrossAttention": [1]},
}
EVALUATED = {"evaluation": {"everySteps": 2, "batches": 1}}
# Token 10 d + p is at place p of document d. Each has two chunks, and the second is short.
DOCUMENTS = [list(range(10 * number, 10 * number + 6)) for number in range(20)]
# Chunk c of document d has the same chunk of the documents that are 7, 9, 11 and 13 further on.
NEIGHBORS = [[(chunk + 2 * step) % 40 for step in (7, 9, 11, 13)] for chunk in range(40)]


def retro(length=8, **data):
    return {"model": MODEL, "training": {"sequenceLength": length}, "data": {"format": "retro"} | data}


def ours(folder, documents=DOCUMENTS, neighbors=NEIGHBORS):
    return write_index(folder / "index", documents, neighbors, SIZE)


def nemos(folder, rows=NEIGHBORS, database=DOCUMENTS, first=0, strides=(None, None)):
    return {
        "path": write_set(folder / "text", DOCUMENTS, SIZE, PADDING, stride=strides[0]),
        "retrievalSet": write_set(folder / "db", database, SIZE, PADDING, True, strides[1]),
        "knnMap": write_map(folder / "map", rows, first),
    }


either_kind = pytest.mark.parametrize("write", [ours, nemos])


def read_samples(recipe, folder, split, count):
    """Each neighbor as its real tokens."""
    dataset, read = getattr(open_here(recipe, folder), split), []
    for sample in (dataset[index] for index in range(count)):
        pairs = zip(sample["neighbors"], sample.pop("neighbor_mask"), strict=True)
        real = [[ids[mask].tolist() for ids, mask in zip(*pair, strict=True)] for pair in pairs]
        read.append({name: values.tolist() for name, values in sample.items()} | {"neighbors": real})
    return read


def samples(folder, changes, count, split="train"):
    return in_worker(read_samples, recipe_of(changes), folder, split, count)


def starting_with(token, read):
    return next(sample for sample in read if sample["tokens"][0] == token)


def documents_in(read):
    return {sample["tokens"][0] // 10 for sample in read}


def retrieved_in(sample):
    return {ids[0] // 10 for chunk in sample["neighbors"] for ids in chunk if ids}


@either_kind
def test_a_chunk_comes_with_its_neighbors_whose_continuations_end_with_their_document(write, tmp_path):
    assert starting_with(10, samples(tmp_path, retro(train=[write(tmp_path)]), 20)) == {
        "tokens": [10, 11, 12, 13, 14, 15, 0, 0],
        "labels": [11, 12, 13, 14, 15, 0, 0, 0],
        "loss_mask": [1, 1, 1, 1, 1, 0, 0, 0],
        "neighbors": [[DOCUMENTS[8], DOCUMENTS[10]], [[84, 85], [104, 105]]],
    }


def test_each_epoch_reads_every_chunk_once_in_an_order_of_its_own(tmp_path):
    read = samples(tmp_path, retro(16, train=[ours(tmp_path)]), 20)
    starts = [token for sample in read for token in sample["tokens"][::SIZE]]
    assert sorted(starts[:40]) == sorted(starts[40:]) == [ids[at] for ids in DOCUMENTS for at in (0, 4)]
    assert starts[:40] != starts[40:]


@either_kind
def test_held_out_documents_are_neither_trained_on_nor_retrieved(write, tmp_path):
    changes = retro(sources=[write(tmp_path)], split=[7, 2, 1]) | {
        "evaluation": {"everySteps": 1, "testBatches": 1}
    }
    for split, documents in (("train", range(14)), ("validation", range(14, 18)), ("test", range(18, 20))):
        read = samples(tmp_path, changes, 14, split)
        assert documents_in(read) == set(documents)
        assert max(max(retrieved_in(sample), default=0) for sample in read) < 14
    # Document 5 has 12, 14, 16 and 18, and document 9 has 16, 18, 0 and 2.
    trained = samples(tmp_path, changes, 14)
    assert starting_with(50, trained)["neighbors"][0] == [DOCUMENTS[12], []]
    assert starting_with(90, trained)["neighbors"][0] == [DOCUMENTS[0], DOCUMENTS[2]]
    assert (
        "neighbors of the train chunks" in in_worker(described, recipe_of(changes), tmp_path, "warnings")[0]
    )


@either_kind
def test_no_neighbor_is_from_a_document_of_the_same_sample(write, tmp_path):
    rows = [[chunk, *row] for chunk, row in enumerate(NEIGHBORS)]  # as NeMo's are without --remove_duplicate
    source = nemos(tmp_path, rows) if write is nemos else ours(tmp_path, neighbors=rows)
    for sample in samples(tmp_path, retro(32, train=[source]), 30):
        assert retrieved_in(sample)
        assert not retrieved_in(sample) & {token // 10 for token in sample["tokens"][::SIZE]}


def test_a_source_does_not_retrieve_what_another_holds_out_of_their_shared_database(tmp_path):
    first = nemos(tmp_path)
    second = first | {"path": write_set(tmp_path / "other", [[199] * 6] * 20, SIZE, PADDING)}
    read = samples(
        tmp_path, retro(sources=[first, second], split=[7, 3, 0]) | {"evaluation": {"everySteps": 1}}, 28
    )
    assert max(max(retrieved_in(sample), default=0) for sample in read if sample["tokens"][0] == 199) == 13


def test_a_copy_of_a_chunk_and_its_continuation_is_never_shown(tmp_path):
    original, near = list(range(10, 20)), [*range(10, 17), 99, 18, 19]
    documents = [original, original, near, [1] * 10]
    rows = [[(chunk + 3) % 12, (chunk + 6) % 12] for chunk in range(12)]
    read = samples(tmp_path, retro(4, train=[ours(tmp_path, documents, rows)]), 12)
    shown = sorted(sample["neighbors"][0] for sample in read if sample["tokens"][0] == 10)
    assert shown == [[[1] * 8, original[:8]], [near[:8], []], [near[:8], [1] * 8]]


def test_nor_is_a_chunk_that_nemos_map_gives_itself(tmp_path):
    selves = [[chunk, *row] for chunk, row in enumerate(NEIGHBORS)]
    read = samples(tmp_path, retro(train=[nemos(tmp_path, selves, [*DOCUMENTS, [1]])]), 20)
    assert starting_with(10, read)["neighbors"] == [[DOCUMENTS[8], DOCUMENTS[10]], [[84, 85], [104, 105]]]


def test_many_copies_draw_a_warning(tmp_path):
    def warnings(source):
        return in_worker(described, recipe_of(retro(train=[source])), tmp_path, "warnings")

    # A larger retrieval set is not known to hold the source, so nothing bars a chunk's own document.
    larger, selves = [*DOCUMENTS, [1]], [[chunk, *row] for chunk, row in enumerate(NEIGHBORS)]
    assert not warnings(nemos(tmp_path, NEIGHBORS, larger))
    (of_a_map,) = warnings(nemos(tmp_path, selves, larger))
    assert of_a_map.startswith(f"about 100% of the train chunks of {tmp_path}/text retrieve a copy")
    twins = [[(chunk + 20) % 40, (chunk + 2) % 40] for chunk in range(40)]
    (of_duplicates,) = warnings(ours(tmp_path, [[number] * 8 for number in range(10)] * 2, twins))
    assert "about 100% of the train chunks" in of_duplicates


def test_both_kinds_blend_by_weight(tmp_path):
    sources = [ours(tmp_path, [[199] * 6] * 20) | {"weight": 3}, nemos(tmp_path) | {"weight": 1}]
    read = samples(tmp_path, retro(train=sources), 40)
    assert Counter(sample["tokens"][0] == 199 for sample in read) == {True: 30, False: 10}


def test_nemos_overlapping_chunks_and_its_separate_database_are_followed(tmp_path):
    # With a stride of 2, a document has 3 chunks, and a sample reads the first and the last.
    rows = [[chunk % 3 + 1, -1] for chunk in range(60)]
    source = nemos(tmp_path, rows, [list(range(100, 111))], strides=(2, 2))
    assert starting_with(0, samples(tmp_path, retro(train=[source]), 20))["neighbors"] == [
        [list(range(102, 110)), []],
        [list(range(106, 111)), []],
    ]


def test_a_map_of_nemos_first_releases_is_read_alike(tmp_path):
    newer = samples(tmp_path, retro(train=[nemos(tmp_path)]), 5)
    assert samples(tmp_path, retro(train=[nemos(tmp_path, first=None)]), 5) == newer


def cut(path):
    os.truncate(path, path.stat().st_size - 2)


def edit(folder, **changes):
    path = folder / "index/index.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    r"index is not a finished index": (ours, lambda at: (at / "index/index.json").unlink()),
    r"train\[0\]\.path: cannot read .*index \(No such": (ours, lambda at: (at / "index").rename(at / "b")),
    r"index\.json is damaged": (ours, lambda at: cut(at / "index/index.json")),
    r"written by a newer Kubetron": (ours, lambda at: edit(at, formatVersion=2)),
    r"tokenizer of 201 tokens, and model\.vocabSize is 200": (ours, lambda at: edit(at, vocabSize=201)),
    r"tokens\.bin has 238 bytes, and should have 240": (ours, lambda at: cut(at / "index/tokens.bin")),
    r"neighbors\.bin has 1,278 bytes": (ours, lambda at: cut(at / "index/neighbors.bin")),
    r"has 1 neighbors for each chunk": (ours, lambda at: ours(at, neighbors=[[0]] * 40)),
    r"chunks of 8 tokens, and model\.retro\.chunkSize is 4": (
        ours,
        lambda at: write_index(at / "index", DOCUMENTS, [[0, 1]] * 20, 8),
    ),
    r"gives train 1 of the 1 documents": (ours, lambda at: ours(at, [[1]], [[-1, -1]])),
    r"db\.bin has 478 bytes": (nemos, lambda at: cut(at / "db.bin")),
    r"text\.idx is not a RETRO data set": (nemos, lambda at: (at / "text.idx").write_bytes(b"MMIDIDX\0\0")),
    r"map is not a KNN map": (nemos, lambda at: (at / "map").write_bytes(b"")),
    r"maps 10 chunks from chunk 30": (nemos, lambda at: write_map(at / "map", NEIGHBORS[30:], 30)),
    r"names chunk 40 of .*db\.bin": (nemos, lambda at: write_map(at / "map", [[40, 0]] * 40)),
    r"made with --retrieval-db": (nemos, lambda at: write_set(at / "db", DOCUMENTS, SIZE, PADDING)),
    r"padded with token 200, and .* with 7": (nemos, lambda at: write_set(at / "db", [[1]], SIZE, 7, True)),
    r"db\.bin holds the token 201": (nemos, lambda at: write_set(at / "db", [[201]], SIZE, PADDING, True)),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_files_that_are_damaged_or_do_not_suit_the_model_are_named_before_training(words, tmp_path):
    write, damage = DAMAGE[words]
    changes = retro(train=[write(tmp_path)])
    damage(tmp_path)
    with pytest.raises(RankError, match=words) as failure:
        samples(tmp_path, changes, 0)
    assert failure.value.cause == Cause.BAD_DATA


def test_nemos_text_without_its_map_is_told_what_it_lacks(tmp_path):
    with pytest.raises(RankError, match="with its knnMap and retrievalSet"):
        samples(tmp_path, retro(train=[{"path": nemos(tmp_path)["path"]}]), 0)


def test_the_recipes_tokenizer_must_be_that_of_the_index(tmp_path):
    changes = retro(train=[ours(tmp_path)], tokenizer=write_wordpiece(tmp_path))
    with pytest.raises(RankError, match=r"tokenized with bytes, and data\.tokenizer is wordpiece"):
        samples(tmp_path, changes, 0)


def test_an_index_that_is_trained_on_is_not_evaluated_on_under_another_name(tmp_path):
    (tmp_path / "link").symlink_to(ours(tmp_path)["path"])
    changes = retro(train=[ours(tmp_path)], validation=[{"path": str(tmp_path / "link")}]) | EVALUATED
    with pytest.raises(RankError, match="is validation data"):
        samples(tmp_path, changes, 0)


def read_after_a_change(recipe, folder):
    from kubetron_trainer.families.retro import index

    dataset = open_here(recipe, folder).train
    index._mapped.cache_clear()  # as on a rank that has not yet read from it
    ours(folder, neighbors=NEIGHBORS[::-1])
    return dataset[0]


def test_other_neighbors_are_another_order_and_are_refused_during_a_run(tmp_path):
    recipe = recipe_of(retro(train=[ours(tmp_path)]))
    before = in_worker(described, recipe, tmp_path, "order")
    with pytest.raises(RankError, match=r"neighbors\.bin is not the file that this run started with"):
        in_worker(read_after_a_change, recipe, tmp_path)
    assert in_worker(described, recipe, tmp_path, "order") != before


def test_mock_samples_have_whole_short_and_missing_neighbors(tmp_path):
    read = samples(tmp_path, retro(16, format="mock"), 20)
    lengths = Counter(len(ids) for sample in read for chunk in sample["neighbors"] for ids in chunk)
    assert lengths.total() == 20 * 4 * 2
    assert lengths[8] > 100
    assert 0 < lengths[0] < lengths.total() - lengths[8]


def test_a_run_resumes_exactly_and_two_replicas_read_the_same_batches(tmp_path):
    source = ours(tmp_path)
    changes = retro(16, sources=[source], split=[8, 2, 0]) | EVALUATED
    whole = run(tmp_path / "whole", changes)
    run(tmp_path / "broken", changes, stop={0: 2})
    assert run(tmp_path / "broken", changes).metrics == whole.metrics
    assert difference(run(tmp_path / "two", changes, ranks=2), whole) < 1e-4
    assert len(list(Path(source["path"]).iterdir())) == 4
