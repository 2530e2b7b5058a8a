"""config.json to `model`, and back."""

import pytest

from kubetron.huggingface.comparison import mismatches
from kubetron.huggingface.config import ConfigError, export_blockers, parse_config, read_config, write_config
from kubetron.recipe import presets
from kubetron.recipe.resolve import find_basis, resolve


def resolved(name):
    spec = {"preset": name, "model": {"bert": {"style": "huggingface"}} if "bert" in name else {}}
    return resolve(spec, find_basis(spec, {}), folder="test")


def config_of(name, **changes):
    return write_config(resolved(name).model, 4096) | changes


@pytest.mark.parametrize("name", [name for name in presets.names() if name != "retro"])
def test_transformers_can_hold_every_preset_but_retro(name):
    assert list(export_blockers(resolved(name))) == []


def test_the_rope_of_transformers_4_and_of_5_read_alike():
    older = config_of("llama31_8b")
    newer = {name: value for name, value in older.items() if not name.startswith("rope_")}
    newer["rope_parameters"] = older["rope_scaling"] | {"rope_theta": 500_000}
    assert read_config(newer) == read_config(older)
    assert read_config(newer).model.rope == resolved("llama31_8b").model.rope


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama3_8b", {"attention_bias": True}, "attention_bias: true (only false)"),
        ("llama3_8b", {"hidden_act": "gelu"}, 'hidden_act: "gelu" (only "silu")'),
        ("llama3_8b", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope scaling of type linear"),
        ("llama3_8b", {"partial_rotary_factor": 0.5}, "rope's partial_rotary_factor: 0.5"),
        ("llama3_8b", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config: gptq"),
        ("llama3_8b", {"model_type": "mistral"}, "sliding_window: 4096"),
        ("qwen3_8b", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope scaling of type yarn"),
        ("qwen3_30b_a3b", {"mlp_only_layers": [0, 5]}, "mlp_only_layers: [0, 5]"),
        ("deepseek_v2_lite", {"topk_method": "group_limited_greedy"}, "topk_method"),
        ("deepseek_v3", {"topk_group": 2}, "topk_group: 2 with num_experts_per_tok: 8"),
        ("bert_110m", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
    ],
)
def test_a_setting_that_would_change_the_logits_is_named(name, changes, words):
    (found,) = read_config(config_of(name, **changes)).unsupported
    assert found.startswith(words)


@pytest.mark.parametrize("value", [None, "x", -1, 1e400, [], {"a": 1}, True])
@pytest.mark.parametrize("name", ["llama31_8b", "qwen3_30b_a3b", "deepseek_v3", "bert_110m"])
def test_any_value_under_any_key_is_read_or_refused_in_words(name, value):
    config, refused = config_of(name, quantization_config=None), 0
    for key in config:
        try:
            read_config(config | {key: value})
        except ConfigError:
            refused += 1
    assert refused


@pytest.mark.parametrize("text", [b"", b"[]", b"\xff\xfe{", b"version https://git-lfs"])
def test_what_is_no_config_is_refused(text):
    with pytest.raises(ConfigError, match="is not"):
        parse_config(text)


def test_prediction_layers_may_be_dropped_and_not_added():
    whole = resolved("deepseek_v3").model
    without = read_config(config_of("deepseek_v3", num_nextn_predict_layers=0)).model
    assert list(mismatches(whole, without)) == []
    assert list(mismatches(without, whole)) == [("mtp.layers", "0", "1")]
