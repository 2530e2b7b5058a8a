"""The `text` format, from files to the samples that a step reads."""

import json
import os
import time
from collections import Counter
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from kubetron.recipe.launch import Launch
from kubetron.report import Cause
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.storage.run_dir import RunDir
from tests.training.harness import RankError, difference, in_worker, recipe_of, run, run_recipe
from tests.unit.data.test_readers import COMPRESSIONS, LINES, TABLES, TEXT_FORMATS

EXAMPLE = Path(__file__).parents[2] / "examples" / "tiny-llama.yaml"
END = 256


def text(*sources, **data):
    sources = [source if isinstance(source, dict) else {"path": str(source)} for source in sources]
    return {
        "model": {"vocabSize": 257},
        "evaluation": {"everySteps": 2, "batches": 1},
        "data": {"format": "text", "sources": sources, "split": [3, 1, 0], "tokenizer": {"type": "bytes"}}
        | data,
    }


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    return path


def open_here(recipe, folder):
    from kubetron_trainer.data_formats import open_splits

    ctx = WorkerContext(Launch.as_given(recipe), recipe, RunDir(folder), 1, 0, 0, 1)
    return open_splits(ctx, lambda decide: decide())


def described(recipe, folder, name):
    return getattr(open_here(recipe, folder), name)


def read_samples(recipe, folder, split, indices):
    dataset = getattr(open_here(recipe, folder), split)
    return [[*dataset[index]["tokens"].tolist(), dataset[index]["labels"][-1].item()] for index in indices]


def samples(folder, changes, indices, split="train"):
    """Each with its last label, so one token longer than a sequence."""
    return in_worker(read_samples, recipe_of(changes), folder, split, indices)


def test_the_example_learns_pythons_reference(tmp_path):
    one_rank = {"resources": {"nodes": 1, "devicesPerNode": 1}, "parallelism": {"tensor": 1, "pipeline": 1}}
    recipe = recipe_of(
        one_rank, {"training": {"steps": 30}}, base=yaml.safe_load(EXAMPLE.read_text())["spec"]
    )
    metrics = run_recipe(tmp_path, recipe, 1).metrics
    assert metrics[0]["loss"] > 5.4
    assert metrics[-1]["validationLoss"] < 3.6


def test_one_plain_file_splits_into_training_and_validation_with_no_token_in_both(tmp_path):
    alphabet = bytes(range(32, 127))  # with its end, 96 tokens: 72 for training, 24 for validation
    changes = text(write(tmp_path / "book.txt", alphabet.decode()))
    expected = [list(alphabet[start : start + 17]) for start in (0, 16, 32, 48)]
    assert sorted(samples(tmp_path, changes, range(4))) == expected
    assert samples(tmp_path, changes, range(2), "validation") == [list(alphabet[72:89])] * 2


def test_each_epoch_reads_every_document_once_in_an_order_of_its_own(tmp_path):
    records = "".join(json.dumps({"body": letter * 15}) + "\n" for letter in "abcdefghijklmnopqrstuvwxyz")
    changes = text(write(tmp_path / "letters.jsonl", records), textField="body", split=[20.1, 5.9, 0])
    read = samples(tmp_path, changes, [*range(60), 10**12])
    epochs = ["".join(chr(sample[7]) for sample in read[start : start + 20]) for start in (0, 20, 40)]
    assert len(set(epochs)) == 3
    assert all(len(set(epoch)) == 20 and set(epoch) <= set("abcdefghijklmnopqrstu") for epoch in epochs)
    assert all(sample[:16].count(END) <= 1 and len(sample) == 17 for sample in read)
    assert {token for sample in samples(tmp_path, changes, range(5), "validation") for token in sample} <= {
        *b"uvwxyz",
        END,
    }


@pytest.mark.parametrize(("weights", "counts"), [((0.7, 0.3), (70, 30)), ((None, None), (20, 80))])
def test_sources_are_blended_by_weight_or_else_by_size(weights, counts, tmp_path):
    write(tmp_path / "folder" / "1.txt", "a" * 215)
    write(tmp_path / "folder" / "2.txt", "a" * 214 + "c")
    paths = (tmp_path / "folder", write(tmp_path / "b.txt", "b" * 1711))
    sources = [
        {"path": str(path)} | ({"weight": w} if w else {}) for path, w in zip(paths, weights, strict=True)
    ]
    read = samples(tmp_path, text(*sources), range(100))
    assert Counter(chr(min(sample)) for sample in read) == dict(zip("ab", counts, strict=True))


def test_tokens_are_made_once_and_again_only_when_the_file_changes(tmp_path):
    book = write(tmp_path / "book.txt", "a" * 200)
    abandoned = tmp_path / "data" / f".draft-{1:032x}"
    abandoned.mkdir(parents=True)
    samples(tmp_path, text(book), [0])
    assert not abandoned.exists()
    made = {path: path.stat().st_mtime_ns for path in tmp_path.glob("data/*/*")}
    samples(tmp_path, text(book), [0])
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("data/*/*")} == made
    book.write_text("b" * 200)
    assert samples(tmp_path, text(book), [0]) == [[ord("b")] * 17]


def test_a_resume_refuses_changed_text_unless_it_is_meant_but_not_a_touched_file(tmp_path):
    book = write(tmp_path / "book.txt", "a" * 200)
    run(tmp_path, text(book), {"training": {"steps": 1}})
    os.utime(book, (0, 0))
    assert run(tmp_path, text(book), {"training": {"steps": 2}}).channels[0].warnings == []
    book.write_text("b" * 200)
    with pytest.raises(RankError, match=r"book\.txt has changed"):
        run(tmp_path, text(book))
    meant = {"data": {"revision": 1}, "evaluation": {"everySteps": 0}}
    assert "changed after step 2" in run(tmp_path, text(book), meant).channels[0].warnings[0]


def tokenize_for_longer_than_a_collective_may_take(ctx):
    from kubetron_trainer import distributed
    from kubetron_trainer.data import pretraining

    patch.object(distributed, "collective_timeout_minutes", lambda recovery: 0.1).start()
    tokenize = pretraining.tokenize_sources
    patch.object(pretraining, "tokenize_sources", lambda *args: time.sleep(7) or tokenize(*args)).start()


def test_other_ranks_outwait_the_tokenizing_and_read_the_same_text(tmp_path):
    pydoc = text({"sample": "pydoc"})
    parallel = run(tmp_path / "two", pydoc, ranks=2, before=tokenize_for_longer_than_a_collective_may_take)
    assert difference(parallel, run(tmp_path / "one", pydoc)) < 1e-4


def word_tokenizer(folder, size):
    vocabulary = {"<end>": 0, "<unknown>": 1} | {f"w{number}": number for number in range(2, size)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    write(folder / "tokenizer_config.json", json.dumps(settings))
    tokenizer.enable_truncation(2)  # as some are saved; it must not cut a document
    tokenizer.save(str(folder / "tokenizer.json"))
    return {"type": "huggingface", "path": str(folder)}


def test_a_hugging_face_tokenizer_ends_documents_and_may_have_ids_past_16_bits(tmp_path):
    records = write(tmp_path / "words.jsonl", '{"text": "w5 w69999 w7"}\n' * 40)
    changes = text(records, tokenizer=word_tokenizer(tmp_path / "tokenizer", 70_000))
    changes["model"] = {"vocabSize": 70_000}
    assert samples(tmp_path, changes, [0]) == [[5, 69_999, 7, 0] * 4 + [5]]


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path):
    changes = text({"sample": "pydoc"}, tokenizer=word_tokenizer(tmp_path / "tokenizer", 300))
    with pytest.raises(RankError, match=r"300 tokens, and model\.vocabSize is 257") as failure:
        samples(tmp_path, changes, [0])
    assert failure.value.cause == Cause.BAD_CONFIGURATION


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("absent.txt", None, r"data\.sources\[0\]\.path: cannot read .*absent\.txt"),
        ("short.txt", "a" * 39, r"data\.split gives validation 10 tokens .* needs 17"),
        ("bad.jsonl", '{"text": "a"}\n{"text"\n', r"bad\.jsonl, line 2: not JSON"),
    ],
)
def test_bad_data_fails_the_run_with_its_place(name, content, words, tmp_path):
    if content:
        write(tmp_path / name, content)
    with pytest.raises(RankError, match=words) as failure:
        run(tmp_path, text(tmp_path / name), ranks=2)
    assert failure.value.cause == Cause.BAD_DATA
    assert failure.value.rank == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [("blend.json", '{"train": "all", "valid": "all/b.txt"}'), ("blend.txt", "all all/b.txt")],
)
def test_a_file_in_a_folder_that_is_trained_on_is_not_evaluated_on(name, content, tmp_path):
    for letter in "ab":
        write(tmp_path / "all" / f"{letter}.txt", letter * 2000)
    changes = text(blendFile=str(write(tmp_path / name, content)), split=[98, 1, 1])
    with pytest.raises(RankError, match=r"b\.txt is validation data, and .* trains on it"):
        samples(tmp_path, changes, [])


def test_only_text_has_a_vocabulary(tmp_path):
    assert in_worker(described, recipe_of(text({"sample": "pydoc"})), tmp_path, "vocabulary")
    assert not in_worker(described, recipe_of(), tmp_path, "vocabulary")


def test_a_data_set_in_every_format_gives_the_samples_of_its_plain_training_text(tmp_path):
    files = {name: content.encode("utf-16") for name, content in TEXT_FORMATS.items()} | TABLES
    for (name, content), (suffix, compress) in zip(files.items(), cycle(COMPRESSIONS.items())):
        write(tmp_path / "set" / f"train-{name}{suffix}", "").write_bytes(compress(content))
    write(tmp_path / "set" / "README.md", "A card")
    write(tmp_path / "set" / "test-0.jsonl", LINES)
    (plain := tmp_path / "plain.jsonl").write_bytes(LINES.encode() * len(files))
    held, clean = (
        recipe_of(text(source), {"evaluation": {"everySteps": 0}}) for source in (tmp_path / "set", plain)
    )
    assert in_worker(described, held, tmp_path, "order") == in_worker(described, clean, tmp_path, "order")
    assert len({path.read_bytes() for path in tmp_path.glob("data/*/tokens.bin")}) == 1
    of_files, of_records = in_worker(described, held, tmp_path, "warnings")  # from the cache
    assert "README.md (a card or licence), test-0.jsonl (validation or test data)" in of_files
    assert f"passed over {2 * len(files)} of {9 * len(files)} records" in of_records
