import pytest

from kubetron.manifests.pod import default_variables
from kubetron_trainer.launcher.agent import gpu_variables as module
from kubetron_trainer.launcher.agent.gpu_variables import ALLOCATOR, QUEUES, gpu_variables
from tests.support.recipes import recipe_of

LLAMA = {"preset": "llama3_70b"}


@pytest.fixture
def variables(tmp_path, monkeypatch):
    """A worker's variables, on a node whose nvidia-smi gives that compute capability."""

    def on_node(spec, capability="9.0", **exported):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{capability}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        module._is_blackwell.cache_clear()
        recipe = recipe_of(spec)
        inherited = default_variables(recipe) | exported | {each.name: each.value for each in recipe.env}
        for name, value in inherited.items():
            monkeypatch.setenv(name, value)
        return inherited | gpu_variables(recipe)

    yield on_node
    module._is_blackwell.cache_clear()


@pytest.mark.parametrize(("capability", "queues"), [("9.0", "1"), ("10.3", "32"), ("[N/A]", "1")])
def test_an_unnamed_gpu_gets_the_queues_that_suit_it(variables, capability, queues):
    assert variables(LLAMA, capability)[QUEUES] == queues


def test_overlapped_experts_get_many_queues_beside_tensor_parallelism(variables):
    spec = {"preset": "qwen3_30b_a3b", "parallelism": {"virtualPipeline": 2}}
    spec |= {"communication": {"expertOverlap": True}, "training": {"recompute": {"granularity": "none"}}}
    found = variables(spec)
    assert found[QUEUES] == "32"
    assert "NCCL_P2P_NET_CHUNKSIZE" not in found


def test_what_a_user_sets_stands(variables):
    spec = LLAMA | {"env": [{"name": QUEUES, "value": "1"}]}
    found = variables(spec, "10.0", NVTE_FWD_LAYERNORM_SM_MARGIN="0")
    margins = found["NVTE_FWD_LAYERNORM_SM_MARGIN"], found["NVTE_BWD_LAYERNORM_SM_MARGIN"]
    assert (found[QUEUES], margins, found["NCCL_P2P_NET_CHUNKSIZE"]) == ("1", ("0", "20"), "2097152")


def test_one_gpu_has_no_traffic_to_make_room_for():
    recipe = recipe_of({"preset": "llama32_1b", "resources": {"devicesPerNode": 1}})
    assert gpu_variables(recipe) == {ALLOCATOR: "expandable_segments:True"}


def test_segments_grow_unless_nccl_registers_them_or_the_user_has_chosen(variables):
    assert variables(LLAMA)[ALLOCATOR] == "expandable_segments:True"
    assert ALLOCATOR not in variables(LLAMA | {"megatron": {"ddp": {"nccl_ub": True}}})
    assert ALLOCATOR not in variables(LLAMA, PYTORCH_ALLOC_CONF="max_split_size_mb:512")


def test_fp32_is_not_multiplied_in_tf32(variables):
    spec = {"preset": "llama32_1b", "resources": {"devicesPerNode": 1}}
    assert "NVIDIA_TF32_OVERRIDE" not in variables(spec)
    assert variables(spec | {"training": {"precision": "fp32"}})["NVIDIA_TF32_OVERRIDE"] == "0"
