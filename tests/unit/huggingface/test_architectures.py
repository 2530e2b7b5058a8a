"""The table of model types."""

from unittest.mock import patch

import pytest

from kubetron.huggingface.architectures.llama import Llama
from kubetron.huggingface.architectures.registry import ARCHITECTURES, architecture_for
from kubetron.huggingface.config import read_config, write_config
from kubetron.recipe.schema.model import Model

SIZES = {"layers": 2, "hiddenSize": 32, "ffnHiddenSize": 48, "attentionHeads": 4, "vocabSize": 99}
LATENT = {"mla": {"kvRank": 8}, "qkNorm": True}


def model_with(fields):
    return Model.model_validate(SIZES | fields)


@pytest.mark.parametrize(
    ("fields", "model_type"),
    [
        ({}, "llama"),
        ({"moe": {"experts": 4}}, "mixtral"),
        ({"qkNorm": True}, "qwen3"),
        ({"qkNorm": True, "moe": {"experts": 4}}, "qwen3_moe"),
        (LATENT | {"moe": {"experts": 4}}, "deepseek_v2"),
        (LATENT | {"moe": {"experts": 4, "score": "sigmoid"}}, "deepseek_v3"),
        (LATENT, "deepseek_v3"),
        ({"family": "bert", "qkNorm": True}, "bert"),
    ],
)
def test_a_model_is_of_the_type_that_has_its_features_and_reads_back_as_that(fields, model_type):
    model = model_with(fields)
    assert architecture_for(model) is ARCHITECTURES[model_type]
    assert architecture_for(read_config(write_config(model, 16)).model) is ARCHITECTURES[model_type]


def test_one_class_and_one_entry_make_a_new_type():
    class Dropped(Llama):
        model_type = "dropped"

        def is_export_type_for(self, model):
            return model.hidden_dropout > 0

        def read_config(self, config):
            return super().read_config(config) | {"hiddenDropout": config["resid_pdrop"]}

        def write_config(self, model, context):
            return super().write_config(model, context) | {"resid_pdrop": model.hidden_dropout}

    with patch.dict(ARCHITECTURES, dropped=Dropped()):
        config = write_config(model_with({"hiddenDropout": 0.25}), 16)
        assert config["model_type"] == "dropped"
        assert read_config(config).model.hidden_dropout == 0.25
        assert write_config(model_with({}), 16)["model_type"] == "llama"
