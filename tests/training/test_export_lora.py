"""An adapter's export, merged and for PEFT, against the logits of the model that was trained."""

import json
import shutil
from functools import partial

import pytest

from tests.training.harness import RankError, in_worker, recipe_of, run
from tests.training.miniatures import split
from tests.training.published import EXPORTED, Published, differing, rewrite, tensors_in
from tests.training.served import (
    export_command,
    keep_recipe,
    logits_in_transformers,
    logits_of_the_run,
    some_tokens,
)

LORA = {
    "peft": {"method": "lora", "rank": 4, "alpha": 6},
    "model": {"mtp": {"layers": 0}},
    "training": {"steps": 2},
}
ADAPTER = {"export": {"format": "huggingface", "lora": "adapter"}}
LAYOUTS = {
    "llama": split(tensor=2),
    "mixtral": split(pipeline=2, virtualPipeline=2),
    "deepseek_v3": split(expert=2),
}


@pytest.fixture(scope="module")
def tuned(published, tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in LAYOUTS}
    for kind, folder in folders.items():
        published[kind].run(folder, LORA, EXPORTED, LAYOUTS[kind], ranks=2)
        keep_recipe(folder, published[kind].recipe(LORA))
    return folders


def both_exports_logits(folders, bases):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    found = {}
    for kind, folder in folders.items():
        export_command(folder, folder / "adapter", settings={"lora": "adapter"})
        adapted = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(bases[kind]), folder / "adapter"
        )
        with torch.no_grad():
            found[kind] = *logits_in_transformers(folder / "export"), adapted(some_tokens(200)).logits.numpy()
    return found


def test_merged_and_under_peft_it_gives_the_logits_that_were_trained(tuned, published, published_logits):
    exports = in_worker(both_exports_logits, tuned, {kind: published[kind].expected for kind in tuned})
    for kind, (merged, adapted) in exports.items():
        (trained,) = published[kind].run(tuned[kind], LORA, work=logits_of_the_run).results
        assert abs(trained - published_logits[kind]).max() > 0.05, kind
        assert abs(merged - trained).max() < 2e-5, kind
        assert abs(adapted - trained).max() < 2e-5, kind


def nudge_one_value(folder):
    tensors = tensors_in(folder)
    tensors["model.layers.1.mlp.up_proj.weight"][7, 3] += 1
    rewrite(folder, tensors)


def test_a_base_may_move_but_not_change(tuned, published, tmp_path):
    moved = Published(shutil.copytree(published["llama"].folder, tmp_path / "moved"))
    export = partial(export_command, tuned["llama"], base=str(moved.folder))
    in_worker(export, tmp_path / "same")
    assert in_worker(differing, tmp_path / "same", tuned["llama"] / "export") == []
    with pytest.raises(RankError, match="holds the weights that the adapter needs"):
        in_worker(partial(export, base=str(tmp_path / "same"), overwrite=True), tmp_path / "same")
    in_worker(nudge_one_value, moved.folder)
    with pytest.raises(RankError, match="holds other weights than the adapter was trained on"):
        in_worker(export, tmp_path / "other")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["moved", "same"]


def test_an_adapter_over_another_runs_checkpoint_is_merged_and_is_no_base_itself(tmp_path):
    half = {"training": {"precision": "bf16", "steps": 1}}
    keep_recipe(run(tmp_path / "base", half).folder, recipe_of(half))
    over = [LORA, {"initFrom": {"checkpoint": str(tmp_path / "base")}}]
    run(tmp_path / "tuned", *over, EXPORTED)
    (trained,) = run(tmp_path / "tuned", *over, work=logits_of_the_run).results
    assert abs(in_worker(logits_in_transformers, tmp_path / "tuned" / "export")[0] - trained).max() < 2e-5
    with pytest.raises(RankError, match="holds only an adapter; export it merged"):
        run(tmp_path / "third", {"initFrom": {"checkpoint": str(tmp_path / "tuned")}})


def test_an_adapter_has_the_base_and_shape_that_it_was_trained_with_whatever_the_recipe_now_says(
    tuned, published, tmp_path
):
    folder = shutil.copytree(tuned["llama"], tmp_path / "run")
    edit = {"initFrom": {"huggingface": "/another"}, "peft": {"alpha": 64, "rank": 2}}
    keep_recipe(folder, published["llama"].recipe(LORA, ADAPTER, edit))
    in_worker(export_command, folder, tmp_path / "out")
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_bytes())
    assert config["base_model_name_or_path"] == str(published["llama"].folder)
    assert (config["lora_alpha"], config["r"]) == (LORA["peft"]["alpha"], LORA["peft"]["rank"])


def test_an_adapter_over_a_stretched_rope_is_refused_before_training(published, tmp_path):
    stretched = {"initFrom": {"strict": False}, "model": {"rope": {"base": 10**6}}}
    with pytest.raises(RankError, match=r"model.rope.base is 500000 there .*; export it merged"):
        published["llama"].run(tmp_path, LORA, ADAPTER, stretched)
    assert not (tmp_path / "checkpoints").exists()
