"""Starting from Hugging Face's weights."""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer, models

from kubetron.huggingface.hub import HubRefusedError, HubUnreachableError, Repository
from kubetron.planning.parameters import total_parameters
from kubetron.report import Cause
from tests.support.vocabulary import write_wordpiece
from tests.training.harness import RankError, in_worker, run_recipe
from tests.training.published import CONFIGS, EXPORTED, UNCHANGING, Published, rewrite, tensors_in
from tests.training.served import logits_in_transformers, logits_of_the_run


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_imported_model_gives_the_logits_of_transformers(kind, published, published_logits, tmp_path):
    imported = published[kind].run(tmp_path, {"model": {"mtp": {"layers": 0}}}, work=logits_of_the_run)
    assert abs(imported.results[0] - published_logits[kind]).max() < 2e-5
    assert imported.channels[0].warnings == []


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "google-bert/bert-base-uncased"])
def test_a_model_from_the_hub_gives_the_logits_of_transformers(name, tmp_path):
    try:
        folder = Repository.on_hub(name).fetch("config.json").parent
    except (HubUnreachableError, HubRefusedError) as error:
        pytest.skip(str(error))
    origin = {"initFrom": {"huggingface": name}, "optimizer": {"distributed": False}}
    imported = Published(folder).run(tmp_path, origin, work=logits_of_the_run)
    gap = abs(imported.results[0] - in_worker(logits_in_transformers, folder)[0]).max()
    print(f"gap to the logits of {name}: {gap:.1e}")
    assert gap < 1e-4
    assert imported.channels[0].warnings == []


def copy_of(model, tmp_path):
    return Published(Path(shutil.copytree(model.folder, tmp_path / "model")))


def refusal(model, tmp_path, *changes):
    with pytest.raises(RankError) as raised:
        model.run(tmp_path / "run", *changes)
    assert raised.value.cause is Cause.BAD_CONFIGURATION
    return str(raised.value)


def test_differences_that_no_shape_shows_are_refused_by_name(published, tmp_path):
    other = {"normEpsilon": 1e-5, "rope": {"base": 10_000, "scaling": {"type": "none"}}}
    message = refusal(published["llama"], tmp_path, {"model": other})
    assert "model.normEpsilon is 1e-06 there and 1e-05 here" in message
    assert "model.rope.base is 500000 there and 10000 here" in message
    assert "model.rope.scaling.type is llama3 there and none here" in message


def damage(folder, kind):
    import torch

    tensors, query = tensors_in(folder), "model.layers.1.self_attn.q_proj"
    changed = {
        "missing": {name: values for name, values in tensors.items() if query not in name},
        "surplus": tensors | {f"{query}.bias": torch.ones(64)},
        "reshaped": tensors | {f"{query}.weight": torch.ones(32, 32)},
        "untied": tensors | {"lm_head.weight": torch.ones(200, 32)},
        "unscaled": tensors | {f"{query}.weight": torch.ones(64, 32).to(torch.float8_e4m3fn)},
    }
    rewrite(folder, changed.get(kind, tensors))
    weights = folder / "model.safetensors"
    if kind == "cut":
        weights.write_bytes(weights.read_bytes()[:-100])
    elif kind == "pickled":
        weights.rename(folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("missing", "q_proj.weight is missing"),
        ("surplus", "q_proj.bias has no place here"),
        ("reshaped", "q_proj.weight is [32, 32] there and [64, 32] here"),
        ("untied", "lm_head.weight is no copy of the embedding"),
        ("unscaled", "without a scale for each block"),
        ("cut", "model.safetensors is damaged or cut short"),
        ("pickled", "has neither model.safetensors nor its index"),
    ],
)
def test_weights_that_their_own_config_does_not_describe_are_refused(kind, words, published, tmp_path):
    model = copy_of(published["qwen3"], tmp_path)
    in_worker(damage, model.folder, kind)
    assert words in refusal(model, tmp_path)


def test_a_lenient_start_keeps_the_tokens_that_both_vocabularies_have(published, tmp_path):
    larger = {"model": {"vocabSize": 210}, "initFrom": {"strict": False}}
    lenient = published["llama"].run(tmp_path, larger, UNCHANGING, EXPORTED)
    told = "".join(lenient.channels[0].warnings)
    assert "the first 200 tokens keep their rows in the embedding and the output layer; the 10 that" in told
    assert "afresh" not in told
    assert in_worker(rows_in_common, published["llama"].folder, tmp_path / "export") == (200, 210)


def rows_in_common(before, after):
    old, new = (tensors_in(folder)["lm_head.weight"] for folder in (before, after))
    return int((old == new[: len(old)]).all(1).sum()), int(new.any(1).sum())


def as_a_bare_encoder(folder):
    tensors = tensors_in(folder)
    rewrite(
        folder, {name.removeprefix("bert."): tensors[name] for name in tensors if name.startswith("bert.")}
    )


def test_the_heads_that_a_bert_lacks_start_afresh(published, tmp_path):
    model = copy_of(published["bert"], tmp_path)
    in_worker(as_a_bare_encoder, model.folder)
    (warning,) = model.run(tmp_path / "run", UNCHANGING).channels[0].warnings
    assert warning.startswith("initFrom: 7 weights start afresh: cls.seq_relationship.weight")


def test_a_run_that_has_saved_no_longer_needs_its_origin(published, tmp_path):
    model = copy_of(published["llama"], tmp_path)
    unbroken, recipe = model.run(tmp_path / "unbroken"), model.recipe()
    model.run(tmp_path / "run", stop={0: 2})
    shutil.rmtree(model.folder)
    assert run_recipe(tmp_path / "run", recipe, 1).metrics == unbroken.metrics


def test_a_bert_keeps_its_own_tokenizer_from_import_to_export_and_refuses_another(published, tmp_path):
    model = copy_of(published["bert"], tmp_path)
    other = write_wordpiece(tmp_path)
    words = (tmp_path / "vocab.txt").read_text().split()
    words[-2:] = words[-1], words[-2]
    rules = Tokenizer(
        models.WordPiece({word: number for number, word in enumerate(words)}, unk_token="[UNK]")
    )
    rules.save(str(model.folder / "tokenizer.json"))  # and no vocab.txt, as transformers 5 saves it
    assert f"its token {min(words[-2:])!r} shows" in refusal(model, tmp_path, {"data": {"tokenizer": other}})
    model.run(tmp_path / "run", UNCHANGING, EXPORTED)
    assert (tmp_path / "run" / "export" / "vocab.txt").read_text().split() == words


def values_read(ctx, channel):
    from kubetron_trainer.huggingface.weights import SafetensorsReader
    from kubetron_trainer.worker import train

    read, counts = SafetensorsReader.read, []

    def counted(*arguments):
        values = read(*arguments)
        counts.append(values.numel())
        return values

    with patch.object(SafetensorsReader, "read", counted):
        train(ctx, channel)
    return sum(counts)


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_each_of_two_ranks_reads_about_half_of_the_weights(split, published, tmp_path):
    frozen = [UNCHANGING, {"peft": {"method": "lora"}}, {"parallelism": {split: 2}}]
    counts = published["llama"].run(tmp_path, *frozen, ranks=2, work=values_read).results
    assert max(counts) < 0.6 * total_parameters(published["llama"].recipe()) < sum(counts)
