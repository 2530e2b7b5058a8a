"""BERT at each parallel layout, and on real text."""

import subprocess
import sys
import time
from itertools import chain, cycle, islice, pairwise

import pytest

from tests.support.vocabulary import CLS, MASK, SEP, write_wordpiece
from tests.training.harness import difference, in_worker, recipe_of, run, run_recipe
from tests.training.miniatures import depth_for
from tests.training.test_indexed import build_with_megatron
from tests.training.test_text import open_here

STYLES = ["huggingface", "megatron"]
SHRUNKEN = {
    "preset": "bert_110m",
    "resources": {"device": "cpu", "devicesPerNode": 1},
    "model": {"layers": 2, "hiddenSize": 32, "ffnHiddenSize": 64, "attentionHeads": 4, "vocabSize": 200},
    "training": {"steps": 30, "globalBatchSize": 16, "microBatchSize": 16, "sequenceLength": 32},
    "optimizer": {"lr": 0.01},
    "schedule": {"warmupSteps": 2},
    "evaluation": {"batches": 2, "testBatches": 1},
    "logging": {"everySteps": 1, "tensorboard": False},
}


def bert(style):
    return {
        "model": {"family": "bert", "kvHeads": 4, "bert": {"style": style, "maxPositions": 24}},
        "training": {"steps": 3},
        "evaluation": {"everySteps": 3, "batches": 2},
        # Samples then differ in their padding, and in how many tokens are masked.
        "megatron": {"dataset": {"short_sequence_probability": 0.5, "masking_probability": 0.3}},
    }


def pydoc(folder):
    data = {"format": "text", "sources": [{"sample": "pydoc"}], "tokenizer": write_wordpiece(folder)}
    return {"data": data | {"split": [8, 1, 1]}}


LAYOUTS = {
    "tp": (2, {"parallelism": {"tensor": 2}}),
    "sp": (2, {"parallelism": {"tensor": 2, "sequence": True}}),
    "vpp": (2, {"parallelism": {"pipeline": 2, "virtualPipeline": 2}}),
    "pp": (3, {"parallelism": {"pipeline": 3}}),  # a middle stage needs the padding mask too
    "dp": (2, {"communication": {"overlapGradReduce": True, "overlapParamGather": True}}),
    "selective": (
        1,
        {"training": {"recompute": {"granularity": "selective", "modules": ["core_attn", "mlp"]}}},
    ),
    "micro-batch": (1, {"training": {"microBatchSize": 4, "recompute": {"granularity": "full"}}}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("style", STYLES)
def test_each_layout_matches_one_rank(style, layout, baseline, tmp_path):
    ranks, changes = LAYOUTS[layout]
    model = bert(style), depth_for(changes)
    gap = difference(run(tmp_path, *model, changes, ranks=ranks), baseline(*model))
    print(f"gap to one rank: {gap:.1e}")
    assert gap < 1e-4


def test_a_checkpoint_resumes_where_the_vocabulary_has_other_padding(baseline, tmp_path):
    changes = bert("huggingface"), {"model": {"vocabSize": 100}}  # 128 rows, then 256
    run(tmp_path, *changes, stop={0: 1})
    assert difference(run(tmp_path, *changes, LAYOUTS["sp"][1], ranks=2), baseline(*changes)) < 1e-4


def test_the_shrunken_preset_trains_on_mock_data(tmp_path):
    losses = run_recipe(tmp_path, recipe_of({"training": {"steps": 2}}, base=SHRUNKEN), 1).column("loss")
    assert losses == pytest.approx([5.3, 5.3], abs=0.15)  # ln 200


@pytest.mark.parametrize("style", STYLES)
def test_the_shrunken_preset_learns_real_text(style, tmp_path):
    changes = {"model": {"bert": {"style": style}}, "training": {"precision": "fp32"}}
    metrics = run_recipe(tmp_path, recipe_of(pydoc(tmp_path), changes, base=SHRUNKEN), 1).metrics
    assert metrics[-1]["validationLoss"] < metrics[0]["loss"] - 1


def test_a_run_on_text_with_dropout_resumes_exactly_when_its_steps_are_raised(tmp_path):
    dropout = {"model": {"hiddenDropout": 0.1, "attentionDropout": 0.1}, "evaluation": {"everySteps": 1}}
    changes = bert("huggingface"), pydoc(tmp_path), dropout
    run(tmp_path / "parts", *changes, {"training": {"steps": 1}})
    assert run(tmp_path / "parts", *changes).metrics == run(tmp_path / "whole", *changes).metrics


def read_masked(recipe, folder, indices):
    dataset = open_here(recipe, folder).train
    return [{name: value.tolist() for name, value in dataset[index].items()} for index in indices]


def prepared(folder, *options):
    (folder / "a.jsonl").write_text('{"text": "A b c. D e!"}\n{"text": "F g? H i j k."}\n')
    data = {"format": "indexed", "train": [{"path": str(folder / "a")}], "tokenizer": write_wordpiece(folder)}
    command = ["data", "prepare", folder / "a.jsonl", "--output", folder / "a", "--workers=1", *options]
    tokenizer = ["--tokenizer=wordpiece", f"--tokenizer-path={folder}"]
    main = "from kubetron.cli.app import main; main()"
    subprocess.run([sys.executable, "-c", main, *command, *tokenizer], check=True)
    whole = {"evaluation": {"everySteps": 0}, "megatron": {"dataset": {"short_sequence_probability": 0}}}
    return recipe_of(bert("huggingface"), {"data": data}, whole)


def test_samples_of_indexed_sentences_are_pairs_that_each_epoch_masks_afresh(tmp_path):
    samples = in_worker(read_masked, prepared(tmp_path, "--sentences"), tmp_path, range(40))
    words = (tmp_path / "vocab.txt").read_text().split()
    seen = set()
    for sample in samples:
        length = sum(sample["is_text"])
        assert sample["is_text"] == [True] * length + [False] * (16 - length)
        assert any(sample["loss_mask"][:length])
        assert not any(sample["loss_mask"][length:])
        rows = zip(sample["tokens"], sample["labels"], sample["loss_mask"], strict=True)
        text = [label if is_masked else token for token, label, is_masked in rows][:length]
        second = text.index(SEP) + 1
        assert (text[0], text[-1]) == (CLS, SEP)
        assert sample["types"] == [0] * second + [1] * (length - second) + [0] * (16 - length)
        seen.add(("".join(words[token] for token in text if token > MASK), sample["is_swapped"]))
    assert seen == {("abc.de", 0), ("deabc.", 1), ("fghijk.", 0), ("hijk.fg", 1)}
    assert len({tuple(sample["loss_mask"]) for sample in samples}) > 10


def read_an_epoch(recipe, folder):
    """The text of each sample, as its two parts in their true order."""
    splits, found = open_here(recipe, folder), []
    for sample in (splits.train[index] for index in range(splits.samples_per_epoch)):
        text = sample["labels"].where(sample["loss_mask"] > 0, sample["tokens"])
        parts = [
            text[(sample["types"] == part) & sample["is_text"] & (text > MASK)].tolist() for part in (0, 1)
        ]
        found.append(parts[::-1] if sample["is_swapped"] else parts)
    return found


@pytest.mark.parametrize("style", STYLES)
def test_an_epoch_has_every_token_of_documents_that_megatron_drops_or_cuts_short(style, tmp_path):
    tokenizer, words = write_wordpiece(tmp_path), cycle(range(MASK + 1, MASK + 30))
    lengths = [[4, 5], [7], [1], [], [3, 600, 0, 2], [100], [20, 2], [2, 2, 2]]
    documents = [[list(islice(words, length)) for length in each] for each in lengths]
    in_worker(build_with_megatron, tmp_path / "a", documents, "uint16")
    data = {"format": "indexed", "train": [{"path": str(tmp_path / "a")}], "tokenizer": tokenizer}
    whole = {"evaluation": {"everySteps": 0}, "megatron": {"dataset": {"short_sequence_probability": 0}}}
    read = in_worker(read_an_epoch, recipe_of(bert(style), {"data": data}, whole), tmp_path)
    texts = [first + second for first, second in read]
    assert sorted(chain(*texts)) == sorted(chain(*chain(*documents)))
    assert all(after - before in (1, -28) for text in texts for before, after in pairwise(text))
    assert sum(not second for _, second in read) == (1 if style == "huggingface" else len(read))


def mask_long_samples(recipe, folder):
    dataset = open_here(recipe, folder).train
    start = time.process_time()
    samples = [dataset[index] for index in range(100)]
    seconds = (time.process_time() - start) / len(samples)
    return seconds, *(sum(each[name].sum().item() for each in samples) for name in ("loss_mask", "is_text"))


def test_long_samples_have_the_share_of_masks_that_was_asked_for(tmp_path):
    recipe = recipe_of(pydoc(tmp_path), {"training": {"sequenceLength": 512}}, base=SHRUNKEN)
    seconds, masked, tokens = in_worker(mask_long_samples, recipe, tmp_path)
    print(f"{seconds * 1000:.0f} ms for a sample of {tokens / 100:.0f} tokens")
    assert masked / tokens == pytest.approx(0.15, abs=0.01)
