"""The `indexed` format, on files that Megatron's own builder wrote."""

import json
import os
import resource
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest

from kubetron.report import Cause
from tests.support.vocabulary import SEP, write_wordpiece
from tests.training.harness import RankError, difference, in_worker, recipe_of, run
from tests.training.test_text import END, described, open_here, samples


def build_with_megatron(prefix, documents, dtype):
    import numpy as np
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", getattr(np, dtype))
    for sentences in documents:
        builder.add_document(
            [token for each in sentences for token in each], [len(each) for each in sentences]
        )
    builder.finalize(f"{prefix}.idx")


def write(prefix, documents, dtype="uint16"):
    prefix.parent.mkdir(exist_ok=True)
    in_worker(build_with_megatron, prefix, [[document] for document in documents], dtype)
    return {"path": str(prefix)}


def indexed(**data):
    return {"data": {"format": "indexed"} | data}


@pytest.mark.parametrize(("dtype", "ending"), [("uint8", ""), ("int64", ".bin"), ("float32", ".idx")])
def test_any_type_is_read_by_its_prefix_or_either_file(dtype, ending, tmp_path):
    write(tmp_path / "a", [[], range(50), []], dtype)
    read = samples(tmp_path, indexed(train=[{"path": f"{tmp_path}/a{ending}"}]), range(3))
    assert sorted(read) == [list(range(start, start + 17)) for start in (0, 16, 32)]


def test_our_writer_makes_the_bytes_that_megatrons_does(tmp_path):
    import numpy as np

    from kubetron_trainer.data.indexed_writer import TokenBlock, write_indexed

    in_worker(build_with_megatron, tmp_path / "theirs", [[[1, 2], [3]], [[4]], [[5, 6, 7]]], "int32")
    parts = [([1, 2, 3, 4], [2, 1, 1], [2, 1]), ([5, 6, 7], [3], [1])]
    blocks = [
        TokenBlock(np.int32(ids).tobytes(), np.int32(sizes), np.int64(counts)) for ids, sizes, counts in parts
    ]
    write_indexed(blocks, tmp_path / "ours", "int32")
    for end in ("bin", "idx"):
        assert (tmp_path / f"ours.{end}").read_bytes() == (tmp_path / f"theirs.{end}").read_bytes()


def test_the_three_splits_of_a_file_share_no_token(tmp_path):
    source = write(tmp_path / "a", [range(start, start + 30) for start in range(0, 180, 30)])
    changes = indexed(sources=[source], split=[4, 3, 2]) | {"evaluation": {"everySteps": 1, "testBatches": 1}}
    for split, tokens in (("train", range(80)), ("validation", range(80, 140)), ("test", range(140, 180))):
        read = {token for sample in samples(tmp_path, changes, range(40), split) for token in sample}
        assert read <= set(tokens)
        assert len(read) > len(tokens) - 16


def test_lists_and_both_kinds_of_blend_file_give_the_same_weighted_blend(tmp_path):
    a, b, c = (write(tmp_path / name, [[number] * 40]) for number, name in enumerate("abc"))
    (tmp_path / "blend.txt").write_text("3 a\n1 b\n")
    (tmp_path / "blend.json").write_text(json.dumps({"train": [3, "a", 1, "b"], "valid": ["c"]}))
    listed = indexed(train=[a | {"weight": 3}, b | {"weight": 1}], validation=[c])
    by_split = indexed(blendFile=str(tmp_path / "blend.json"))
    read = samples(tmp_path, listed, range(40))
    assert Counter(sample[0] for sample in read) == {0: 30, 1: 10}
    assert samples(tmp_path, by_split, range(40)) == read
    assert samples(tmp_path, indexed(blendFile=str(tmp_path / "blend.txt")), range(40)) == read
    for changes in (listed, by_split):
        assert samples(tmp_path, changes | {"evaluation": {"everySteps": 1}}, [0], "validation") == [[2] * 17]
    with pytest.raises(RankError, match=r"has no test data; add it, or set evaluation\.testBatches: 0"):
        samples(tmp_path, by_split | {"evaluation": {"testBatches": 1}}, [0])


def read_many_files(folder, count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    for number in range(count):
        build_with_megatron(folder / str(number), [[[number] * 20]], "uint16")
    sources = [{"path": str(folder / str(number))} for number in range(count)]
    dataset = open_here(recipe_of(indexed(train=sources)), folder).train
    return [dataset[index]["tokens"][0].item() for index in range(count)]


def test_a_blend_may_have_more_files_than_a_process_starts_with_descriptors(tmp_path):
    assert sorted(in_worker(read_many_files, tmp_path, 200)) == list(range(200))


def only_rank_0_builds(ctx):
    from kubetron_trainer.data import cache

    if ctx.rank:
        patch.object(cache, "_save", None).start()


def test_rank_0_builds_indices_once_in_the_runs_folder_and_nothing_is_downloaded(tmp_path):
    source = write(tmp_path / "volume" / "a", [range(start, start + 25) for start in range(0, 100, 25)])
    unreachable = {"type": "huggingface", "path": "not a hub id"}  # loading it would fail
    changes = indexed(train=[source], tokenizer=unreachable)
    whole = run(tmp_path / "two", changes, ranks=2, before=only_rank_0_builds)
    run(tmp_path / "one", changes, stop={0: 2})
    built = {path: path.stat().st_mtime_ns for path in tmp_path.glob("one/data/indices/*")}
    assert difference(run(tmp_path / "one", changes), whole) < 1e-4
    assert built == {path: path.stat().st_mtime_ns for path in tmp_path.glob("one/data/indices/*")} != {}
    assert sorted(path.name for path in (tmp_path / "volume").iterdir()) == ["a.bin", "a.idx"]


def first_sample(recipe, folder):
    return {name: value.tolist() for name, value in open_here(recipe, folder).train[0].items()}


@pytest.mark.parametrize("masks", [True, False])
def test_eod_mask_loss_leaves_out_what_follows_the_end_of_a_document(masks, tmp_path):
    changes = indexed(train=[write(tmp_path / "a", [[1, 2, 3, END]] * 5)], tokenizer={"type": "bytes"})
    recipe = recipe_of(
        changes, {"model": {"vocabSize": 257}, "megatron": {"dataset": {"eod_mask_loss": masks}}}
    )
    assert in_worker(first_sample, recipe, tmp_path)["loss_mask"] == [1, 1, 1, not masks] * 4


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


DAMAGE = {
    r"data\.train\[0\]\.path: cannot read .*a\.bin": lambda a: Path(f"{a}.bin").unlink(),
    r"cannot read .*a\.idx": lambda a: Path(f"{a}.idx").unlink(),
    r"a\.bin has 78 bytes, and its index describes 80": lambda a: cut(Path(f"{a}.bin"), 2),
    r"a\.bin has 82 bytes": lambda a: Path(f"{a}.bin").write_bytes(bytes(82)),
    r"a\.idx is cut short": lambda a: cut(Path(f"{a}.idx"), 1),
    r"a\.idx is not an index": lambda a: Path(f"{a}.idx").write_text(""),
    r"a\.idx describes no tokens": lambda a: write(a, []),
    r"holds the token 200, and the vocabulary has 200": lambda a: write(a, [[200] * 40]),
    r"holds the token -1": lambda a: write(a, [[-1] * 40], "int32"),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_bad_pair_is_named_before_training(words, tmp_path):
    changes = indexed(train=[write(tmp_path / "a", [range(40)])])
    DAMAGE[words](tmp_path / "a")
    with pytest.raises(RankError, match=words) as failure:
        samples(tmp_path, changes, [])
    assert failure.value.cause == Cause.BAD_DATA


def test_a_wrong_token_that_the_first_look_misses_is_named_when_it_is_read(tmp_path):
    tokens = [1] * 1_000_000
    tokens[20_000] = 777
    changes = indexed(train=[write(tmp_path / "a", [tokens])]) | {"training": {"sequenceLength": 100_000}}
    assert samples(tmp_path, changes, []) == []
    with pytest.raises(RankError, match="holds the token 777"):
        samples(tmp_path, changes, range(9))


def shares_of_the_shards(folder, weights):
    from kubetron_trainer.data.blend import Blend, BlendPattern

    class Named(int):
        def __getitem__(self, index):
            return self

    blend = Blend([Named(number) for number in range(len(weights))], BlendPattern.of(weights, folder))
    return [sum(blend[batch * 512 + row] > 0 for row in range(512)) / 512 for batch in range(40)]


def test_many_small_shards_take_their_share_of_every_batch(tmp_path):
    shares = in_worker(shares_of_the_shards, tmp_path, [0.7] + [0.0003] * 1000)
    assert shares == pytest.approx([0.3] * 40, abs=0.01)


def test_a_pair_that_is_trained_on_is_not_evaluated_on_under_another_name(tmp_path):
    write(tmp_path / "data" / "a", [range(40)])
    (tmp_path / "link").symlink_to(tmp_path / "data")
    (tmp_path / "blend.json").write_text(json.dumps({"train": "data/a", "test": "link/a.idx"}))
    changes = indexed(blendFile=str(tmp_path / "blend.json")) | {"evaluation": {"testBatches": 1}}
    with pytest.raises(RankError, match=r"a\.bin is test data, and .*train\[0\] trains on it") as failure:
        samples(tmp_path, changes, [])
    assert failure.value.cause == Cause.BAD_DATA


def read_after_a_change(recipe, folder, documents):
    from kubetron_trainer.data import indexed as indexed_files

    dataset = open_here(recipe, folder).train
    indexed_files._open.cache_clear()  # as on a rank that has not yet read from it
    build_with_megatron(folder / "a", [[document] for document in documents], "uint16")
    os.utime(folder / "a.bin", (0, 0))
    return dataset[0]["tokens"].tolist()


@pytest.mark.parametrize("documents", [[range(10), range(10, 20)], [range(1, 21)], [range(90)]])
def test_a_pair_that_is_replaced_during_a_run_is_refused_but_not_a_copy(documents, tmp_path):
    recipe = recipe_of(indexed(train=[write(tmp_path / "a", [range(20)])]))
    assert in_worker(read_after_a_change, recipe, tmp_path, [range(20)]) == list(range(16))
    with pytest.raises(RankError, match=r"not the files? that this run started with") as failure:
        in_worker(read_after_a_change, recipe, tmp_path, documents)
    assert failure.value.cause == Cause.BAD_DATA


def test_a_decoder_reads_a_file_of_sentences_as_it_reads_the_same_documents_whole(tmp_path):
    documents = [
        [],
        *([range(at, at + 3), [], range(at + 3, at + 11)] for at in range(0, 110, 11)),
        [],
        [[1]],
    ]
    in_worker(build_with_megatron, tmp_path / "sentences", documents, "uint16")
    whole = write(
        tmp_path / "whole", [[token for each in document for token in each] for document in documents]
    )
    evaluated = {"evaluation": {"everySteps": 1}}
    for split, count in (("train", 12), ("validation", 6)):
        found, expected = (
            samples(tmp_path, indexed(sources=[source], split=[2, 1, 0]) | evaluated, range(count), split)
            for source in ({"path": str(tmp_path / "sentences")}, whole)
        )
        assert found == expected


def test_a_decoder_ends_the_documents_of_a_file_that_was_made_for_bert(tmp_path):
    documents = [[range(at, at + 3), range(at + 3, at + 10)] for at in range(10, 180, 10)]
    in_worker(build_with_megatron, tmp_path / "sentences", documents, "uint16")
    whole = write(tmp_path / "whole", [[*first, *second, SEP] for first, second in documents])
    tokenizer = write_wordpiece(tmp_path)
    found, expected = (
        samples(
            tmp_path, indexed(train=[source], tokenizer=tokenizer) | {"model": {"vocabSize": 200}}, range(30)
        )
        for source in ({"path": str(tmp_path / "sentences")}, whole)
    )
    assert found == expected


def test_the_validation_order_follows_the_validation_data_alone(tmp_path):
    a, b, c = (write(tmp_path / name, [[number] * 40]) for number, name in enumerate("abc"))

    def order(train, validation, every=1):
        changes = indexed(train=[train], validation=[validation]) | {"evaluation": {"everySteps": every}}
        return in_worker(described, recipe_of(changes), tmp_path, "validation_order")

    assert order(a, c) == order(b, c) != order(a, b)
    assert order(a, c, every=0) == ""
