"""What one stage of training hands on to the next: its positions, its longest context and its tokens."""

import json
import shutil

import pytest

from tests.training.harness import RankError, in_worker, run
from tests.training.published import EXPORTED, UNCHANGING, Published, rewrite, tensors_in

STRETCHED = {"model": {"rope": {"base": 10**6}}}
ONE_STEP = {"training": {"steps": 1}}
LORA = {"peft": {"method": "lora", "rank": 2}}


def length(tokens):
    return {"training": {"sequenceLength": tokens}}


def after(stage, **options):
    return {"initFrom": {"checkpoint": str(stage.folder), **options}}


def exported(stage):
    config = json.loads((stage.folder / "export" / "config.json").read_bytes())
    return config["rope_theta"], config["max_position_embeddings"]


def told(stage):
    return [message for message in stage.channels[0].warnings if message.startswith("initFrom")]


@pytest.fixture(scope="module")
def imported(published, tmp_path_factory):
    """A model of 32 tokens, with a base of 10,000."""
    folder = shutil.copytree(published["llama"].folder, tmp_path_factory.mktemp("imported") / "model")
    rewrite(folder, max_position_embeddings=32, rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    return Published(folder)


@pytest.fixture(scope="module")
def extended(imported, tmp_path_factory):
    return imported.run(tmp_path_factory.mktemp("extended"), ONE_STEP, STRETCHED, length(64), EXPORTED)


def test_stretching_needs_no_lenience_and_is_named(extended):
    (message,) = told(extended)
    assert message.endswith("model.rope.base is 10000 there and 1000000 here")
    assert exported(extended) == (10**6, 64)


@pytest.mark.parametrize("kind", ["checkpoint", "huggingface"])
def test_a_stage_that_would_undo_the_extension_is_refused_with_the_rope_to_copy(
    kind, imported, extended, tmp_path
):
    source = extended.folder / "export" if kind == "huggingface" else extended.folder
    with pytest.raises(RankError) as raised:
        imported.run(tmp_path, ONE_STEP, {"initFrom": {kind: str(source)}})
    assert "model.rope.base is 1000000 there and 10000 here" in str(raised.value)
    assert "set model.rope to {base: 1000000, scaling: {type: none}}" in str(raised.value)


def test_a_lenient_stage_may_undo_it_and_says_so(imported, extended, tmp_path):
    (message,) = told(imported.run(tmp_path, ONE_STEP, after(extended, strict=False)))
    assert message.endswith("model.rope.base is 1000000 there and 10000 here")


def test_every_later_stage_exports_the_longest_context(imported, extended, tmp_path):
    tuned = imported.run(tmp_path / "tuned", ONE_STEP, STRETCHED, after(extended))
    merged = imported.run(tmp_path / "lora", ONE_STEP, STRETCHED, after(tuned), LORA, EXPORTED)
    assert told(tuned) == told(merged) == []
    assert exported(merged) == (10**6, 64)


def test_a_run_whose_length_is_edited_down_exports_the_longer_one(imported, extended, tmp_path):
    shutil.copytree(extended.folder, tmp_path / "run")
    resumed = imported.run(tmp_path / "run", {"training": {"steps": 2}}, STRETCHED, EXPORTED)
    assert exported(resumed) == (10**6, 64)


def test_the_stages_of_0_1_0_tell_their_context_by_their_recipes(tmp_path):
    first = run(tmp_path / "first", ONE_STEP, length(64))
    second = run(tmp_path / "second", ONE_STEP, after(first))
    for marker in tmp_path.glob("*/checkpoints/*/kubetron.json"):
        fields = json.loads(marker.read_bytes())
        for name in ("longestContext", "recipe", "history"):
            del fields["position"][name]
        marker.write_text(
            json.dumps({name: fields[name] for name in ("formatVersion", "time", "position", "files")})
        )
    assert exported(run(tmp_path / "third", ONE_STEP, after(second), EXPORTED)) == (10_000, 64)


def test_an_adapter_alone_cannot_stretch_a_checkpoints_rope(imported, extended, tmp_path):
    further = {"model": {"rope": {"base": 10**7}}, "export": {"lora": "adapter"}}
    with pytest.raises(RankError, match=r"model.rope.base is 1000000 there .*; export it merged"):
        imported.run(tmp_path, after(extended), LORA, further)
    assert not (tmp_path / "checkpoints").exists()


def compare_rows(before, after):
    found = []
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, new = (tensors_in(folder)[name] for folder in (before, after))
        added = new[len(old) :]
        found.append((new[: len(old)].equal(old), bool(added.any(1).all()), round(added.std().item(), 2)))
    return found


@pytest.mark.parametrize(
    "layout", [{"tensor": 2}, pytest.param({"fsdp": True}, marks=pytest.mark.long), {}], ids=str
)
def test_a_larger_vocabulary_keeps_a_checkpoints_rows_and_draws_the_new_ones(
    layout, imported, extended, tmp_path
):
    larger = {"model": {"vocabSize": 300, "initStd": 0.05}, "parallelism": layout}
    changes = (UNCHANGING, STRETCHED, EXPORTED, larger, after(extended, strict=False))
    (message,) = told(imported.run(tmp_path, *changes, ranks=2))
    assert "the first 200 tokens keep their rows" in message
    assert in_worker(compare_rows, extended.folder / "export", tmp_path / "export") == 2 * [
        (True, True, 0.05)
    ]


def test_lora_cannot_learn_the_tokens_that_a_checkpoint_lacks(imported, extended, tmp_path):
    with pytest.raises(RankError, match="has 200 tokens, and LoRA would leave the rest untrained"):
        imported.run(tmp_path, STRETCHED, LORA, {"model": {"vocabSize": 300}}, after(extended, strict=False))
