"""Training on prompts and answers: packing, epochs, and evaluation on a set that ends."""

from collections import Counter
from unittest.mock import patch

import pytest

from kubetron.report import Cause
from tests.training.harness import RankError, difference, in_worker, recipe_of, run
from tests.training.miniatures import LATENT
from tests.training.test_text import open_here
from tests.training.tuning import LORA, questions, squad, write_lines

PACKED = {"data": {"packing": True}}
EVALUATED = {"evaluation": {"everySteps": 1, "batches": 1000}}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("data") / "questions.jsonl", questions())


def examples_read(recipe, folder, split="train", epochs=1):
    """The texts of each sample."""
    splits = open_here(recipe, folder)
    dataset = getattr(splits, split)
    count = epochs * splits.samples_per_epoch if split == "train" else len(dataset)
    samples = (dataset[index] for index in range(count))
    return [
        [bytes(text.tolist()) for text in each["tokens"].split(each["lengths"].tolist())] for each in samples
    ]


@pytest.mark.parametrize("model", [{}, LATENT], ids=["llama", "latent"])
def test_packed_and_unpacked_examples_give_the_same_loss(file, model, tmp_path):
    rows = len(in_worker(examples_read, recipe_of(squad(file), PACKED), tmp_path))
    unpacked = run(tmp_path / "a", squad(file), LORA, model, {"training": {"globalBatchSize": 12}})
    packed = run(tmp_path / "b", squad(file), LORA, model, PACKED, {"training": {"globalBatchSize": rows}})
    print(f"gap of packing: {difference(packed, unpacked):.1e}")
    assert rows <= 6
    assert difference(packed, unpacked) < 2e-5


@pytest.mark.parametrize("packing", [False, True])
def test_each_epoch_has_every_example_once_in_an_order_of_its_own(file, packing, tmp_path):
    samples = in_worker(examples_read, recipe_of(squad(file, packing=packing)), tmp_path, "train", 2)
    first, second = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    assert len({text for sample in first for text in sample}) == sum(map(len, first)) == 12
    assert first != second
    assert sorted(first) == sorted(second)


def test_a_small_source_still_gives_each_split_an_example_of_its_own(file, tmp_path):
    data = squad(file, train=[], sources=[{"path": str(file)}])
    recipe = recipe_of(data, {"evaluation": {"everySteps": 1, "testBatches": 1}})
    read = [in_worker(examples_read, recipe, tmp_path, split) for split in ("train", "validation", "test")]
    assert list(map(len, read)) == [10, 1, 1]
    assert len({text for split in read for (text,) in split}) == 12


def test_weights_decide_each_sources_share(file, tmp_path):
    other = write_lines(tmp_path / "other.jsonl", [next(questions()) | {"question": "Other?"}] * 4)
    sources = [{"path": str(file), "weight": 1}, {"path": str(other), "weight": 3}]
    samples = in_worker(examples_read, recipe_of(squad(file, train=sources)), tmp_path)
    assert Counter(b"Other?" in text for (text,) in samples) == {True: 12, False: 4}


def test_evaluation_counts_each_example_once_whatever_the_batch(file, tmp_path):
    held_out = write_lines(tmp_path / "held-out.jsonl", list(questions(17))[12:])
    unmoved = {"training": {"steps": 1}, "schedule": {"warmupSteps": 5}}
    recipe = [squad(file, validation=[{"path": str(held_out)}]), LORA, EVALUATED, unmoved]
    (exact,) = run(tmp_path / "a", *recipe, {"training": {"globalBatchSize": 5}}).metrics
    (ragged,) = run(tmp_path / "b", *recipe, PACKED, ranks=2).metrics
    assert ragged["validationLoss"] == pytest.approx(exact["validationLoss"], abs=1e-5)


def by_epochs(epochs, **training):
    return {"training": {"epochs": epochs, **training}, "schedule": {"decaySteps": 0}}


def test_epochs_come_to_steps_and_a_schedule_that_ends_with_them(file, tmp_path):
    counted = run(
        tmp_path / "a", squad(file), LORA, {"training": {"steps": 5}, "schedule": {"decaySteps": 0}}
    )
    run(tmp_path / "b", squad(file), LORA, by_epochs(1.5), stop={0: 2})
    resumed = run(tmp_path / "b", squad(file), LORA, by_epochs(1.5))
    assert resumed.metrics == counted.metrics
    assert resumed.told()[-1].steps == 5


def test_more_epochs_go_on_from_the_examples_read_and_keep_the_decay(file, tmp_path):
    first = run(tmp_path, squad(file), LORA, by_epochs(1)).metrics
    assert run(tmp_path, squad(file), LORA, by_epochs(1)).metrics == first
    extended = run(tmp_path, squad(file), LORA, by_epochs(2, globalBatchSize=6))
    assert extended.column("step") == [1, 2, 3, 4, 5]
    assert extended.column("lr")[3:] == pytest.approx([0.001, 0.001])
    assert any("lowest rate from step 3" in warning for warning in extended.channels[0].warnings)


def test_text_has_epochs_too(tmp_path):
    (tmp_path / "text").write_text("x" * 16 * 10)
    data = {"format": "text", "train": [{"path": str(tmp_path / "text")}], "tokenizer": {"type": "bytes"}}
    trained = run(tmp_path / "run", {"data": data, "model": {"vocabSize": 300}}, by_epochs(1))
    assert trained.column("step") == [1, 2, 3]


def shapes(ctx, channel):
    import torch

    from kubetron_trainer.data_formats import open_loader, open_splits
    from kubetron_trainer.distributed import Communicator

    comm = Communicator(ctx, torch.device("cpu"))
    batches = open_loader(open_splits(ctx, comm.decide_on_rank_0).train, ctx.recipe, comm.device)
    return [each["tokens"].size(1) for each in batches.starting_at(0)], batches.tokens_in(0)


def test_short_examples_do_not_pay_for_the_whole_sequence(file, tmp_path):
    long = {"training": {"sequenceLength": 4096, "globalBatchSize": 12}}
    ((lengths, tokens),) = run(tmp_path, squad(file), long, work=shapes).results
    assert set(lengths) == {64, 96}
    assert sum(lengths) - 12 * 32 < tokens < sum(lengths)


def test_truncation_is_counted_in_a_warning(file, tmp_path):
    (warning,) = (
        run(tmp_path, squad(file), {"training": {"steps": 1, "sequenceLength": 64}}).channels[0].warnings
    )
    too_long = sum(
        len(f"Context: {each['context']} Question: {each['question']} Answer: {each['answers']['text'][0]}")
        > 64
        for each in questions()
    )
    assert warning.startswith(
        f"{file}: {too_long} of 12 examples are longer than training.sequenceLength, 64"
    )


def test_a_bad_record_fails_the_run_by_its_line(tmp_path):
    file = write_lines(tmp_path / "bad.jsonl", [*questions(2), {"context": "a"}])
    with pytest.raises(RankError, match=r"bad.jsonl, line 3: the record has no 'question'") as raised:
        run(tmp_path / "run", squad(file))
    assert raised.value.cause == Cause.BAD_DATA


def ours_and_transformers(recipe, folder, messages):
    from transformers import AutoTokenizer

    theirs, sample = (
        AutoTokenizer.from_pretrained(recipe.data.tokenizer.path),
        open_here(recipe, folder).train[0],
    )
    learned = theirs.decode(sample["labels"][sample["loss_mask"] > 0])
    ids = [sample["tokens"][0].item(), *sample["labels"].tolist()]
    return ids, theirs.apply_chat_template(messages, return_dict=False), learned


def test_a_real_template_gives_the_tokens_of_transformers(tmp_path):
    turns = [
        ("user", "Où est Paris ?"),
        ("assistant", "En France. 🥖"),
        ("user", "Sûr ?"),
        ("assistant", "Oui"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    data = {
        "format": "chat",
        "train": [{"path": str(write_lines(tmp_path / "chat.jsonl", [{"messages": messages}]))}],
        "tokenizer": {"type": "huggingface", "path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    }
    recipe = recipe_of({"data": data, "model": {"vocabSize": 49152}, "training": {"sequenceLength": 128}})
    ours, theirs, learned = in_worker(ours_and_transformers, recipe, tmp_path, messages)
    assert ours == theirs[:-1]  # which is the line break after the last turn
    assert learned == "En France. 🥖<|im_end|>Oui<|im_end|>"


def read_from_a_stand_in_hub(recipe, folder):
    import huggingface_hub
    import pyarrow
    from pyarrow.parquet import write_table

    asked = []

    def download(repository, name, *, repo_type, local_dir):
        asked.append((repo_type, repository, name))
        (local_dir / name).parent.mkdir(parents=True, exist_ok=True)
        write_table(pyarrow.Table.from_pylist(list(questions(5))), local_dir / name)

    patch.object(huggingface_hub, "hf_hub_download", download).start()
    return [open_here(recipe, folder).samples_per_epoch for _ in range(2)], asked


def test_squad_with_no_source_is_fetched_once(file, tmp_path):
    counts, asked = in_worker(read_from_a_stand_in_hub, recipe_of(squad(file, train=[])), tmp_path)
    assert counts == [5, 5]
    assert asked == [("dataset", "rajpurkar/squad", "plain_text/train-00000-of-00001.parquet")]
