"""What a recipe says reaches Megatron's configurations, by its own fields or by Megatron's names."""

import fnmatch
import re
from unittest.mock import patch

import pytest
import yaml

from kubetron.recipe import megatron
from kubetron.report import Cause
from kubetron.rules import check, passthrough
from tests.support.recipes import ROOT
from tests.training import megatron_kinds
from tests.training.harness import RankError, difference, in_worker, recipe_of, run
from tests.training.miniatures import DEEP

ON_GPU = {"resources": {"device": "H100"}, "training": {"precision": "bf16"}}
HALF = {"training": {"steps": 2}}


def transformer(**values):
    return {"megatron": {"transformer": values}}


def test_the_list_of_fields_is_that_of_the_installed_megatron():
    assert yaml.safe_load(megatron_kinds.FILE.read_text()) == in_worker(megatron_kinds.installed_kinds)


@pytest.mark.parametrize("section", megatron.SECTIONS)
def test_the_policy_speaks_only_of_fields_and_needs_that_exist(section):
    config = megatron.policy_for(section)
    assert set(config.architecture) <= set(config.open) <= set(config.kinds)
    assert [name for name in config.open if config.controlling_field(name)] == []
    needs = {need for needs in config.open.values() for need in needs}
    assert needs <= set(passthrough._conditions(recipe_of()))
    for patterns in (*config.controlled.values(), *config.refused.values()):
        assert [pattern for pattern in patterns if not fnmatch.filter(config.kinds, pattern)] == []


def names_that_fields_decide(recipe):
    from kubetron_trainer.models.config import recipe_settings

    return set(recipe_settings(recipe))


def test_no_name_that_a_field_decides_is_open():
    decided = in_worker(names_that_fields_decide, recipe_of(base={"preset": "deepseek_v3"}))
    assert "kv_lora_rank" in decided
    assert decided & set(megatron.policy_for("transformer").open) == set()


def configured(recipe, names):
    """As text. Transformer Engine is absent here, and OptimizerConfig would look for its Adam."""
    from kubetron_trainer.kernels.local import TorchKernels
    from kubetron_trainer.models.build import ddp_config
    from kubetron_trainer.models.config import transformer_config
    from kubetron_trainer.training import optimizer

    patch.object(optimizer.OptimizerConfig, "__post_init__", lambda config: None).start()
    configs = {
        "transformer": transformer_config(recipe, TorchKernels()),
        "ddp": ddp_config(recipe),
        "optimizer": optimizer.optimizer_config(recipe),
    }
    return {name: str(getattr(configs[name.split(".")[0]], name.split(".")[1])) for name in names}


GPU_OPTIONS = {
    "fp8": (
        {"training": {"precision": "fp8", "fp8": {"scaling": "blockwise", "format": "e4m3"}}},
        {
            "transformer.fp8": "e4m3",
            "transformer.fp8_recipe": "blockwise",
            "transformer.params_dtype": "torch.bfloat16",
            "optimizer.fp8_recipe": "blockwise",
            "optimizer.bf16": "True",
        },
    ),
    "precision-aware": (
        {"optimizer": {"precisionAware": True}, "megatron": {"optimizer": {"exp_avg_sq_dtype": "float32"}}},
        {
            "optimizer.use_precision_aware_optimizer": "True",
            "optimizer.exp_avg_dtype": "torch.bfloat16",
            "optimizer.exp_avg_sq_dtype": "torch.float32",
            "optimizer.main_params_dtype": "torch.float32",
            "optimizer.store_param_remainders": "False",
            "ddp.grad_reduce_in_fp32": "False",
        },
    ),
    "overlaps": (
        {
            "resources": {"nodes": 4, "device": "GB200"},  # whose NVLink joins pods
            "parallelism": {"tensor": 2, "sequence": True, "pipeline": 2},
            "communication": {"tensorOverlap": True, "deferEmbeddingGrad": True, "deferLimit": 3},
            **transformer(gradient_accumulation_fusion=True, attention_backend="flash", window_size=[7, 0]),
        },
        {
            "transformer.tp_comm_overlap": "True",
            "transformer.defer_embedding_wgrad_compute": "True",
            "transformer.wgrad_deferral_limit": "3",
            "transformer.attention_backend": "AttnBackend.flash",
            "transformer.window_size": "(7, 0)",
        },
    ),
}


@pytest.mark.parametrize("name", GPU_OPTIONS)
def test_options_for_a_gpu_reach_megatrons_configuration(name):
    changes, expected = GPU_OPTIONS[name]
    recipe = recipe_of(ON_GPU, changes)
    assert check(recipe) == []
    assert in_worker(configured, recipe, list(expected)) == expected


@pytest.mark.parametrize(
    "changes",
    [
        transformer(add_qkv_bias=True),
        transformer(softmax_scale=1.0),
        transformer(rotary_interleaved=True),
        transformer(no_rope_freq=2),
        transformer(activation_func_clamp_value=0.1, bias_activation_fusion=False),
        {"megatron": {"optimizer": {"decoupled_lr": 0.1}}},
        {"megatron": {"optimizer": {"decoupled_weight_decay": False}}},
        {"megatron": {"optimizer": {"grad_norm_skip_threshold": 2.2}}},  # between the two steps' norms
    ],
    ids=lambda changes: next(name for values in changes["megatron"].values() for name in values),
)
def test_a_name_that_should_change_the_numbers_does(changes, baseline, tmp_path):
    assert check(recipe_of(changes)) == []
    assert difference(run(tmp_path, HALF, changes), baseline(HALF)) > 1e-4


def test_tuning_changes_no_number(baseline, tmp_path):
    tuned = {
        "parallelism": {"tensor": 2},
        "training": {"recompute": {"granularity": "full"}},
        **transformer(
            distribute_saved_activations=True, bias_activation_fusion=True, bias_dropout_fusion=True
        ),
    }
    assert difference(run(tmp_path / "tensor", tuned, ranks=2), baseline()) < 1e-4
    grouped = {
        "parallelism": {"pipeline": 2, "virtualPipeline": 2},
        **transformer(microbatch_group_size_per_vp_stage=4, overlap_p2p_comm_warmup_flush=True),
    }
    assert difference(run(tmp_path / "pipeline", DEEP, grouped, ranks=2), baseline(DEEP)) < 1e-4


def test_a_checkpoint_is_not_loaded_into_another_architecture(tmp_path):
    run(tmp_path, HALF, transformer(softmax_scale=1.0))
    with pytest.raises(RankError, match=r"softmax_scale 1\.0, and not unset") as failure:
        run(tmp_path, transformer(bias_dropout_fusion=True))
    assert failure.value.cause == Cause.FOLDER_MISMATCH


def test_the_manual_lists_every_name_that_may_be_set():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "megatron.md").read_text()))
    assert {
        name for section in megatron.SECTIONS for name in megatron.policy_for(section).open
    } - listed == set()
