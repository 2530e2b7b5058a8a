"""What a run trains on and evaluates on, across edits of its recipe and of its files."""

import gzip
import json
import os
import random
import shutil
from collections import Counter
from unittest.mock import patch

import pytest

from kubetron.recipe.continuation import recorded_spec
from kubetron.recipe.launch import Launch
from kubetron.report import Cause
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState
from tests.support.chat import PLAIN, write_tokenizer
from tests.support.vocabulary import write_wordpiece
from tests.training.harness import RankError, in_worker, recipe_of, run
from tests.training.test_indexed import build_with_megatron
from tests.training.test_retro_data import DOCUMENTS, ours, retro

BASE = {"model": {"vocabSize": 30_000}, "training": {"globalBatchSize": 1}}
EVALUATED = {"evaluation": {"everySteps": 1, "batches": 1}}
ONE_EPOCH = {"training": {"steps": 0, "epochs": 1}}


class Reader:
    """Reads a run's samples as its steps would, and keeps the state that its checkpoints would."""

    def __init__(self, folder):
        self.folder, self.done = folder, TrainState()

    def open(self, *changes):
        from kubetron_trainer.data_formats import open_splits

        self.recipe, run_dir = recipe_of(BASE, *changes), RunDir(self.folder / "run")
        run_dir.path.mkdir(exist_ok=True)
        launch, generation = Launch.as_given(self.recipe), run_dir.fence.claim_first()
        ctx = WorkerContext(launch, self.recipe, run_dir, generation, 0, 0, 1, done=self.done)
        return open_splits(ctx, lambda decide: decide())

    def read(self, count, *changes):
        """The tokens of so many more samples, or with None of all up to the end of the recipe's epochs."""
        splits, first = self.open(*changes), self.done.samples
        last = splits.last_sample if count is None else first + count
        read = [splits.train[index]["tokens"].tolist() for index in range(first, last)]
        done = TrainState(
            step=last,
            samples=last,
            tokens=self.done.trained_tokens + sum(map(len, read)),
            data=splits.state,
            data_order=splits.order,
            recipe=recorded_spec(self.recipe),
        )
        self.done = TrainState.model_validate_json(done.model_dump_json())
        return read

    def refusal(self, *changes):
        with pytest.raises(TrainingError) as raised:
            self.open(*changes)
        assert raised.value.cause is Cause.BAD_DATA
        return str(raised.value)

    def as_released(self):
        self.done = self.done.model_copy(update={"data": None, "tokens": None})


def in_a_worker(test):
    """The test's body runs where Megatron is imported, with a `Reader` of its folder."""
    BODIES[test.__name__] = test

    def outer(tmp_path):
        in_worker(call_body, test.__name__, tmp_path)

    return outer


BODIES = {}


def call_body(name, folder):
    os.chdir(folder)
    BODIES[name](Reader(folder))


def numbers(name, first, count=1601, document=50):
    """An indexed source in which no token occurs twice."""
    ids = range(first, first + count)
    build_with_megatron(name, [[ids[at : at + document]] for at in range(0, count, document)], "uint16")
    return {"path": name}


def indexed(*sources, **data):
    return {"data": {"format": "indexed", "sources": list(sources)} | data}


def questions(name, count, longer=()):
    """SQuAD's records, each with a context of its own."""
    with open(name, "w") as file:  # noqa: PTH123
        for at in range(count):
            answer = "x" * (60 if at in longer else 1 + at % 7)
            record = {"context": f"<{name}{at}>", "question": "q", "answers": [{"text": answer}]}
            file.write(json.dumps(record) + "\n")
    return {"path": name}


def squad(*sources, length=128, **data):
    data = {"format": "squad", "sources": list(sources), "tokenizer": {"type": "bytes"}} | data
    return {"data": data, "training": {"sequenceLength": length}}


def contexts(samples):
    texts = (bytes(token for token in sample if token < 256).decode() for sample in samples)
    return [part.partition(">")[0] for text in texts for part in text.split("<")[1:]]


def text(name, seed, count=40):
    draw = random.Random(seed)
    with (gzip.open if name.endswith(".gz") else open)(name, "wt") as file:
        file.writelines(
            json.dumps({"text": "".join(draw.choices("abcdefgh", k=99))}) + "\n" for _ in range(count)
        )
    return {"path": name}


def texts(**data):
    return {"data": {"format": "text", "tokenizer": {"type": "bytes"}} | data}


def flat(samples):
    return [token for sample in samples for token in sample]


def length(tokens):
    return {"training": {"sequenceLength": tokens}}


def weighted(source, weight):
    return source | {"weight": weight}


@in_a_worker
def test_training_has_the_share_of_each_split_that_is_not_read(reader):
    data = indexed(numbers("a", 0), split=[2, 1, 1])
    assert reader.open(data).samples_per_epoch == 100
    assert reader.open(data, EVALUATED).samples_per_epoch == 75
    assert reader.open(data, {"evaluation": {"testBatches": 1}}).samples_per_epoch == 75
    assert len(set(contexts(reader.read(None, squad(questions("q", 10)), ONE_EPOCH)))) == 10


@in_a_worker
def test_no_edit_evaluates_on_what_was_trained_on(reader):
    a, b = numbers("a", 0), numbers("b", 2000)
    trained = set(flat(reader.read(75, indexed(a, split=[2, 1, 1]), EVALUATED)))
    both = {"evaluation": {"everySteps": 1, "testBatches": 1}, "training": {"seed": 7}}
    trained |= set(flat(reader.read(200, indexed(b, a, split=[2, 1, 1]))))  # evaluation off: a's part stays
    splits = reader.open(indexed(a, split=[2, 1, 1]), both)
    validation, test = (
        {*flat(each[at]["tokens"].tolist() for at in range(9))} for each in (splits.validation, splits.test)
    )
    assert not trained & (validation | test)
    assert not validation & test
    assert "text of b.bin that may now be validation data, since nothing" in reader.refusal(
        indexed(b, a, split=[2, 1, 1]), EVALUATED
    )
    assert "a.bin that may now be validation" in reader.refusal(indexed(a, split=[1, 1, 0]), EVALUATED)
    reader.read(1, indexed(a, split=[9, 1, 0]), EVALUATED)  # a smaller part of what was held back
    for end in ("bin", "idx"):
        shutil.move(f"b.{end}", f"moved.{end}")
    lists = indexed(train=[a], validation=[{"path": "moved"}])
    assert "trained on text of moved.bin" in reader.refusal(lists, EVALUATED)


@in_a_worker
def test_a_copy_is_not_evaluated_on_under_any_name_or_compression(reader):
    os.mkdir("folder")  # noqa: PTH102
    text("folder/a.jsonl", 0), text("folder/b.jsonl", 1)
    folder, copy, other = {"path": "folder"}, text("copy.jsonl.gz", 0), text("other.jsonl", 2)
    for data in (texts(train=[folder], validation=[copy]), texts(sources=[folder, copy], split=[3, 1, 0])):
        assert "is validation data" in reader.refusal(data, EVALUATED)
        reader.open(data)
    reader.open(texts(train=[folder], validation=[other]), EVALUATED)
    reader.open(texts(sources=[copy, {"path": "folder/a.jsonl"}], split=[3, 1, 0]), EVALUATED)  # cut alike
    for name in "xy":
        (reader.folder / f"folder/{name}.jsonl").write_text("\n")
    reader.open(texts(sources=[folder], split=[3, 1, 0]), EVALUATED)  # blank shards are no copies
    for name in "cdefg":
        text(f"folder/{name}.jsonl.gz", 0)
    assert "folder/e.jsonl.gz is a copy of folder/a.jsonl, and 2 more" in reader.refusal(
        texts(sources=[folder], split=[3, 1, 0]), EVALUATED
    )


@in_a_worker
def test_text_keeps_its_place_and_its_split_once_it_is_prepared(reader):
    data = texts(sources=[text("a.jsonl", 0)])
    unbroken = reader.read(20, data)
    reader.done = TrainState()
    read = reader.read(10, data)
    (pair,) = {path.with_suffix("") for path in reader.folder.glob("run/data/*/tokens.bin")}
    prepared = {"path": str(shutil.copytree(pair.parent, reader.folder / "prepared") / pair.name)}
    assert "nothing of it was held back" in reader.refusal(indexed(prepared, split=[3, 1, 0]), EVALUATED)
    assert read + reader.read(10, indexed(prepared)) == unbroken


@in_a_worker
def test_a_template_that_makes_other_examples_does_not_move_trained_ones_into_validation(reader):
    with open("a.jsonl", "w") as file:  # noqa: PTH123
        for at in range(20):
            turn = [{"role": "user", "content": f"{at}"}, {"role": "assistant", "content": "x"}]
            file.write(json.dumps({"messages": turn * (4 if at > 12 else 1)}) + "\n")
    for name, mark in (("per-turn", "{{ '!' * loop.last }}"), ("marked", "!")):
        (reader.folder / name).write_text(PLAIN.replace("<end>", mark + "<end>"))
    tokenizer = write_tokenizer(reader.folder / "tokenizer")

    def chat(template=None):
        fields = {"sources": [{"path": "a.jsonl"}], "split": [3, 1, 0], "chatTemplate": template}
        return {"data": {"format": "chat", "tokenizer": tokenizer, **fields}} | length(256)

    start = reader.done
    reader.read(1, chat("marked"), EVALUATED)
    reader.open(chat(), EVALUATED)  # the same examples, in other tokens
    reader.done = start
    reader.read(1, chat("per-turn"), EVALUATED)
    assert "has trained on text of a.jsonl" in reader.refusal(chat(), EVALUATED)
    reader.read(1, chat())
    assert "has trained on text of a.jsonl" in reader.refusal(chat(), EVALUATED)


@in_a_worker
def test_a_changed_file_is_named_and_a_revision_accepts_it(reader):
    os.mkdir("folder")  # noqa: PTH102
    text("folder/a.jsonl", 0), text("folder/b.jsonl", 1)
    data = texts(sources=[{"path": "folder"}], split=[3, 1, 0])
    first = reader.read(5, data, EVALUATED)
    text("folder/a.jsonl", 0)  # the same bytes
    assert not set(map(tuple, first)) & set(map(tuple, reader.read(5, data, EVALUATED)))
    text("folder/a.jsonl", 2), text("folder/c.jsonl", 3), os.remove("folder/b.jsonl")  # noqa: PTH107
    assert reader.refusal(data).endswith(
        "folder/a.jsonl has changed, folder/b.jsonl is gone, folder/c.jsonl is new; "
        "restore it, or if that is meant, set data.revision to 1"
    )
    revised = {"data": {"revision": 1}}
    assert "has trained on text of folder/a.jsonl" in reader.refusal(data, revised, EVALUATED)
    reader.read(1, data, revised)
    text("folder/a.jsonl", 4)
    assert "set data.revision to 2" in reader.refusal(data, revised)


def overwrite(path, offset, *, keep_time=False):
    status = os.stat(path)  # noqa: PTH116
    with open(path, "r+b") as file:  # noqa: PTH123
        file.seek(offset)
        file.write(b"\1\1")
    os.utime(path, ns=(0, status.st_mtime_ns + (not keep_time)))


@in_a_worker
def test_a_mapped_file_is_read_whole_once_and_watched_while_training(reader):
    from kubetron_trainer.data.tracking import files

    build_with_megatron("a", [[[7] * 1_000_000]], "uint16")
    data = indexed({"path": "a"})
    reader.read(1, data)
    with patch.object(files, "_digest_of_pieces", None):
        train = reader.open(data).train
    os.utime("a.bin", (1, 1))
    assert train[1]["tokens"].tolist() == [7] * 16
    overwrite("a.bin", 40_000)  # between the pages that name its caches
    with pytest.raises(TrainingError, match=r"a\.bin is not the file that this run started with"):
        train[2]
    assert "a.bin has changed" in reader.refusal(data)


@in_a_worker
def test_a_change_that_keeps_the_time_is_found_by_the_tokens(reader):
    data = indexed(numbers("a", 0))
    reader.read(1, data)
    overwrite("a.bin", 100, keep_time=True)
    assert "a.bin has changed" in reader.refusal(data)


@in_a_worker
def test_of_a_large_corpus_a_start_reads_a_bounded_part(reader):
    from kubetron_trainer.data.tracking import files

    build_with_megatron("a", [[[7] * 1_000_000]], "uint16")
    data = indexed({"path": "a"})
    with patch.object(files, "MOST_MAPPED_BYTES", 500_001):
        reader.read(1, data)
    os.utime("a.bin", (1, 1))
    assert "one piece in 5 is the same" in reader.open(data).warnings[0]
    overwrite("a.bin", 5 * files.PIECE_BYTES + 30_000)
    assert "a.bin has changed" in reader.refusal(data)


@in_a_worker
def test_no_token_repeats_over_random_edits_of_the_blend_and_the_length(reader):
    sources = [numbers(name, 8000 * at, 6401) for at, name in enumerate("abc")]
    draw, read = random.Random(0), []
    for _ in range(10):
        chosen = [weighted(each, draw.randint(1, 5)) for each in draw.sample(sources, draw.randint(1, 3))]
        edit = (
            indexed(*chosen),
            length(draw.choice([8, 16, 24, 32])),
            {"training": {"seed": draw.randint(1, 2)}},
        )
        before = reader.done
        stretch = reader.read(5, *edit) + reader.read(5, *edit)
        reader.done = before
        assert reader.read(10, *edit) == stretch  # a restart changes nothing
        read += flat(stretch)
    assert len(set(read)) == len(read)


@in_a_worker
def test_an_epoch_has_every_token_once_after_a_shorter_length_and_new_data(reader):
    a, b = numbers("a", 0, document=2000), numbers("b", 2000, 801, document=2000)
    read = reader.read(60, indexed(a), ONE_EPOCH) + reader.read(7, indexed(b, a), length(8), ONE_EPOCH)
    read += reader.read(None, indexed(b, a), length(8), ONE_EPOCH)
    sources, made = (
        reader.open(indexed(b, a), length(8), ONE_EPOCH).sources,
        {"training": {"steps": len(read)}},
    )
    assert [source.epochs("train", recipe_of(BASE, made)) for source in sources] == pytest.approx([1, 1])
    assert sorted(flat(read)) == [*range(1600), *range(2000, 2800)]
    assert sorted(flat(reader.read(None, indexed(numbers("c", 5000, document=2000)), ONE_EPOCH))) == [
        *range(5000, 6600)
    ]


@in_a_worker
def test_a_longer_sample_is_whole_text_and_the_least_read_comes_first(reader):
    data = indexed(numbers("a", 0, document=2000)), ONE_EPOCH
    before = set(flat(reader.read(50, *data)))
    after = reader.read(None, *data, length(32))
    assert all(sample == list(range(sample[0], sample[0] + 32)) for sample in after)
    repeats = [len(before.intersection(sample)) for sample in after]
    assert repeats == sorted(repeats)
    assert set(repeats) == {0, 16}
    assert before | set(flat(after)) == set(range(1600))


@in_a_worker
def test_retro_reads_each_chunk_once_across_lengths(reader):
    source = ours(reader.folder)
    read = reader.read(4, retro(16, sources=[source]), ONE_EPOCH)
    read += reader.read(None, retro(8, sources=[source]), ONE_EPOCH)
    assert sorted(filter(None, flat(read))) == flat(DOCUMENTS)[1:]


@in_a_worker
def test_bert_reads_new_sentences_first_at_another_length(reader):
    sentences = [[range(at, at + 4), range(at + 4, at + 8)] for at in range(8, 200, 8)]
    build_with_megatron("a", sentences, "uint16")
    data = indexed({"path": "a"}, tokenizer=write_wordpiece(reader.folder))
    model = {"model": {"family": "bert", "kvHeads": 4, "vocabSize": 200}}
    whole = {"megatron": {"dataset": {"short_sequence_probability": 0.001}}}
    read = reader.read(10, data, model, whole) + reader.read(None, data, model, whole, length(32), ONE_EPOCH)
    documents = [
        Counter(token // 8 for token in sample if token >= 8).most_common(1)[0][0] for sample in read
    ]
    assert sorted(documents) == list(range(1, 25))


@in_a_worker
def test_each_example_is_read_once_whatever_its_pool_its_pack_and_its_length(reader):
    a, b, c = questions("a", 40, longer=[3]), questions("b", 30), questions("c", 20)
    read = reader.read(9, squad(a, b, length=56), ONE_EPOCH)
    read += reader.read(4, squad(b, a, packing=True), ONE_EPOCH)
    read += reader.read(5, squad(weighted(a, 1), weighted(c, 3)), ONE_EPOCH)
    read += reader.read(2, squad(a, b, c, length=200, packing=True), ONE_EPOCH)
    read += reader.read(None, squad(a, b, c, length=200, packing=True), ONE_EPOCH)
    assert Counter(Counter(contexts(read)).values()) == {1: 90}


@in_a_worker
def test_examples_that_come_to_fit_do_not_move_the_cut_between_the_splits(reader):
    a = questions("a", 40, longer=[1, 2, 3])
    trained = set(contexts(reader.read(None, squad(a, length=56, split=[1, 1, 0]), EVALUATED, ONE_EPOCH)))
    held = reader.open(squad(a, split=[1, 1, 0]), EVALUATED).validation
    validated = set(contexts(held[at]["tokens"].tolist() for at in range(len(held))))
    assert (len(trained), len(validated), trained & validated) == (18, 19, set())


@in_a_worker
def test_a_checkpoint_with_no_places_gets_those_of_the_recipe_that_trained_it(reader):
    a, b = numbers("a", 0), numbers("b", 2000)
    both = {
        "evaluation": {"everySteps": 1, "testBatches": 1}
    }  # which holds back what release 0.1.0 always did
    data = indexed(weighted(a, 3), weighted(b, 1), split=[2, 1, 1])
    unbroken = reader.read(30, data, both)
    reader.done = TrainState()
    read = reader.read(10, data, both)
    reader.as_released()
    released = reader.done
    assert read + reader.read(10, data) + reader.read(10, data) == unbroken
    reader.done = released
    read = flat(read + reader.read(30, indexed(weighted(b, 3), weighted(a, 1), split=[2, 1, 1]), EVALUATED))
    assert len(set(read)) == len(read)


@in_a_worker
def test_a_checkpoint_whose_tokens_are_mended_is_told_that_the_cut_has_moved(reader):
    from kubetron_trainer.checkpoints.compatibility import initial_state, resume_warnings

    data = indexed(numbers("a", 0), split=[2, 1, 1])
    reader.read(10, data, EVALUATED, {"evaluation": {"testBatches": 1}})
    reader.as_released()
    reader.done = reader.done.model_copy(update={"data_order": "of other tokens"})
    for changes, is_told in (([EVALUATED], True), ([], False)):
        splits = reader.open(data, *changes)
        (warning,) = resume_warnings(reader.recipe, reader.done, initial_state(reader.recipe, splits))
        assert "goes on at sample 10" in warning
        assert ("may now hold out some that was trained on" in warning) is is_told


@in_a_worker
def test_tokens_of_examples_are_counted_without_padding(reader):
    data = squad(questions("a", 40)), {"training": {"steps": 0, "tokens": 4000}}
    assert len(flat(reader.read(None, *data))) == pytest.approx(4000, rel=0.02)


def test_tokens_follow_another_batch_and_a_finished_run_refuses_other_contents(tmp_path):
    source = text(str(tmp_path / "a.jsonl"), 0)
    changes = texts(sources=[source]) | {"model": {"vocabSize": 257}, "training": {"steps": 0, "tokens": 300}}
    run(tmp_path / "run", changes, stop={0: 2})
    halved = changes, {"training": {"globalBatchSize": 2}}
    assert run(tmp_path / "run", *halved).column("tokens") == [64, 128, 160, 192, 224, 256, 288, 320]
    text(source["path"], 1)
    with pytest.raises(RankError, match=r"a\.jsonl has changed"):
        run(tmp_path / "run", *halved)
    os.remove(source["path"])  # noqa: PTH107
    assert run(tmp_path / "run", *halved).results == [True]


def decide_on_more_than_the_store_takes(ctx, channel):
    import torch

    from kubetron_trainer.distributed import Communicator

    comm = Communicator(ctx, torch.device("cpu"))
    is_whole = comm.decide_on_rank_0(lambda: bytes(range(256)) * 40_000) == bytes(range(256)) * 40_000
    comm.barrier()
    return is_whole


def test_every_rank_gets_the_record_of_very_many_files(tmp_path):
    assert run(tmp_path, ranks=2, work=decide_on_more_than_the_store_takes).results == [True, True]
