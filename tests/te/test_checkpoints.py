"""Real checkpoints, saved under one set of kernels and resumed under the other."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from kubetron_trainer.device import stay_on_cpu
from tests.te import exchange

# What a tensor is called under Transformer Engine, and under the torch kernels.
RENAMES = {
    r"self_attention\.linear_qkv\.layer_norm_": "input_layernorm.",
    r"linear_(q|kv)_up_proj\.layer_norm_": r"\1_layernorm.",
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
    r"experts\.(linear_fc\d)\.weight(\d+)": r"experts.local_experts.\2.\1.weight",
}

each_model = pytest.mark.parametrize("model", exchange.MODELS)


@pytest.fixture(scope="module")
def without_te():
    """Calls a function in another process: Megatron uses Transformer Engine's Adam wherever it imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), stay_on_cpu) as process:
        yield lambda *call: process.submit(*call).result()


def renamed(name):
    for theirs, ours in RENAMES.items():
        name = re.sub(theirs, ours, name)
    return name


def assert_same(under_te, under_torch):
    under_te = {renamed(name): values for name, values in under_te.items()}
    assert sorted(under_te) == sorted(under_torch)
    assert [name for name in under_te if not torch.equal(under_te[name], under_torch[name])] == []


@each_model
def test_the_torch_kernels_resume_from_transformer_engine(model, without_te, tmp_path):
    saved = exchange.save(model, "transformerEngine", tmp_path / "run")
    loaded, steps = without_te(exchange.load, model, "torch", tmp_path / "run")

    assert_same(saved, loaded)
    assert steps == {exchange.STEP}


@each_model
def test_transformer_engine_resumes_from_the_torch_kernels(model, without_te, tmp_path):
    saved = without_te(exchange.save, model, "torch", tmp_path / "run")
    loaded, steps = exchange.load(model, "transformerEngine", tmp_path / "run")

    assert_same(loaded, saved)
    assert steps == {exchange.STEP}


@pytest.mark.parametrize("model", [name for name in exchange.MODELS if name.endswith("lora")])
def test_both_kernels_find_the_same_base_beneath_an_adapter(model, without_te):
    assert (
        exchange.base_digest(model, "transformerEngine")
        == without_te(exchange.base_digest, model, "torch")
        != ""
    )
