"""Exports, judged by the tensors that went in and by what transformers makes of them."""

import json

import pytest

from tests.training.harness import difference, in_worker
from tests.training.miniatures import split
from tests.training.published import EXPORTED, UNCHANGING, differing
from tests.training.served import keep_recipe, logits_in_transformers

LAYOUTS = {
    "llama": split(tensor=2, sequence=True),
    "qwen3": split(pipeline=2, virtualPipeline=2),
    "qwen3_moe": split(tensor=2, expertTensor=2),
    "mixtral": split(expert=2),
    "deepseek_v2": split(fsdp=True),
    "deepseek_v3": split(tensor=2, expert=2, expertTensor=1),
    "bert": split(tensor=2),
}


@pytest.fixture(scope="module")
def round_trips(published, tmp_path_factory):
    return {
        kind: published[kind].run(tmp_path_factory.mktemp(kind), UNCHANGING, EXPORTED, layout, ranks=2)
        for kind, layout in LAYOUTS.items()
    }


@pytest.mark.parametrize("kind", LAYOUTS)
def test_an_import_at_any_layout_is_exported_as_the_same_tensors(kind, published, round_trips, tmp_path):
    assert in_worker(differing, published[kind].expected, round_trips[kind].folder / "export") == []
    assert difference(round_trips[kind], published[kind].run(tmp_path, UNCHANGING)) < 1e-4


def test_transformers_gives_each_export_the_logits_of_its_origin(round_trips, published_logits):
    exports = in_worker(logits_in_transformers, *(run.folder / "export" for run in round_trips.values()))
    gaps = {
        kind: abs(logits - published_logits[kind]).max()
        for kind, logits in zip(LAYOUTS, exports, strict=True)
    }
    assert gaps == dict.fromkeys(LAYOUTS, 0)


def test_a_second_stage_still_has_the_first_models_context_and_token_ids(published, round_trips, tmp_path):
    keep_recipe(first := round_trips["llama"].folder, published["llama"].recipe())
    published["llama"].run(tmp_path, {"initFrom": {"checkpoint": str(first)}}, UNCHANGING, EXPORTED)
    export = tmp_path / "export"
    config = json.loads((export / "config.json").read_bytes())
    assert (config["max_position_embeddings"], config["bos_token_id"], config["eos_token_id"]) == (
        131072,
        1,
        2,
    )
    assert json.loads((export / "generation_config.json").read_bytes())["eos_token_id"] == 2
