"""Hugging Face's weights in Transformer Engine's layers, against the same in the torch kernels'."""

import pytest

from tests.te import imported
from tests.te.test_checkpoints import assert_same, without_te  # noqa: F401


@pytest.mark.parametrize("model", ["llama", "qwen3-moe", "deepseek-v3", "huggingface-bert", "llama-lora"])
def test_both_sets_of_kernels_import_the_same_weights(model, without_te, tmp_path):  # noqa: F811
    without_te(imported.publish, model, tmp_path)
    under_te = imported.load(model, "transformerEngine", tmp_path)

    assert_same(under_te, without_te(imported.load, model, "torch", tmp_path))
    assert [name for name, values in under_te.items() if "lora" not in name and values.max() < 2] == []
