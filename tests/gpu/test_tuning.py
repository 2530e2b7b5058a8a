"""Export, import, packing and LoRA, one after the other."""

import pytest

from tests.gpu.runs import Run, largest_gap, training
from tests.training.tuning import questions, squad, write_lines

EXPORT = {"export": {"format": "huggingface"}}
FP32 = training(precision="fp32")
NO_EVALUATION = {"evaluation": {"everySteps": 0}}


@pytest.fixture(scope="module")
def tuning(tmp_path_factory):
    """A fine-tuning on packed questions, from the export of a run on the GPU."""
    folder = tmp_path_factory.mktemp("base")
    data = squad(write_lines(folder / "questions.jsonl", questions(200)), packing=True)
    base = Run(folder / "run", data, NO_EVALUATION, EXPORT).finish()
    return [data, NO_EVALUATION, {"task": "finetune", "initFrom": {"huggingface": base.result.export}}]


def test_tuning_an_imported_model_on_packed_examples_gives_the_numbers_of_the_cpu(tuning, tmp_path):
    whole = [*tuning, FP32, {"peft": {"method": "none"}}]
    reference = Run(tmp_path / "cpu", *whole, {"resources": {"device": "cpu"}}).finish()
    run = Run(tmp_path / "run", *whole).finish()
    print(f"gap imported and packed: {largest_gap(run, reference):.1e}")
    assert largest_gap(run, reference) < 1e-4


@pytest.mark.parametrize("packing", [True, False])
def test_an_adapter_learns_and_its_merged_export_has_what_it_learned(packing, tuning, tmp_path):
    common = [*tuning, {"data": {"packing": packing}}]
    lora = {"peft": {"method": "lora", "rank": 8}, "optimizer": {"lr": 3e-3}, "schedule": {"decaySteps": 30}}
    run = Run(tmp_path / "run", *common, lora, EXPORT, training(steps=30)).finish()
    merged = {"initFrom": {"huggingface": run.result.export}, "peft": {"method": "none"}}
    again = Run(tmp_path / "again", *common, merged, training(steps=1)).finish()
    before, after = run.metrics[0]["loss"], again.metrics[0]["loss"]  # of the same batch
    print(f"gap LoRA, packing {packing}: loss {before:.3f} to {after:.3f}")
    assert after < 0.9 * before
