"""From a model's folder to one that can be served, by `kubectl apply`."""

import json

from tests.support.cluster import TRAINING_SECONDS
from tests.support.recipes import example_spec, tiny


def test_a_finished_run_is_exported_by_an_edit_and_then_tuned_from_its_export(namespace):
    model = example_spec()["model"]
    data = {"format": "text", "sources": [{"sample": "pydoc"}], "tokenizer": {"type": "bytes"}}
    first = namespace.submit(tiny(model=model, data=data))
    first.wait_for_condition("Succeeded", seconds=TRAINING_SECONDS)
    assert "export" not in first.status

    first.edit(export={"format": "huggingface"})
    first.wait(lambda: "export" in first.status and first.status["phase"] == "Succeeded", TRAINING_SECONDS)
    assert (first.folder / "export" / "model.safetensors").exists()
    assert first.status["export"]["path"] == f"/runs/{namespace.name}/first/export"
    assert len(list((first.folder / "checkpoints").iterdir())) == 1

    question = {"context": "Pods run on nodes.", "question": "Where?", "answers": [{"text": "nodes"}]}
    (first.folder / "questions.jsonl").write_text(f"{json.dumps(question)}\n" * 8)
    spec = tiny(
        task="finetune",
        model=model,
        training={"sequenceLength": 64},
        storage={"claimName": f"{first.status['workload']['name']}-checkpoints"},
        initFrom={"huggingface": f"{namespace.name}/first/export"},
        peft={"method": "lora", "rank": 4},
        data={"format": "squad", "train": [{"path": f"/runs/{namespace.name}/first/questions.jsonl"}]},
        export={"format": "huggingface", "lora": "adapter"},
    )
    tuned = namespace.submit(spec, "tuned")
    tuned.wait_for_condition("Succeeded", seconds=TRAINING_SECONDS)
    assert tuned.status["export"]["path"] == f"/runs/{namespace.name}/tuned/export"
    assert (first.folder.with_name("tuned") / "export" / "adapter_model.safetensors").exists()
