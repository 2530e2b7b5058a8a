"""Transformer Engine's own `initialize_ub`, up to the C++ objects that would map other devices' memory."""

import os
from unittest.mock import MagicMock, patch

import pytest
import torch.distributed as dist
from transformer_engine.pytorch.module import base

from kubetron_trainer.kernels.transformer_engine import TransformerEngineKernels, allocate_buffers
from kubetron_trainer.models.config import transformer_config
from tests.support.recipes import recipe_of
from tests.te.ranks import rank_of

tex = base.tex  # the C++ extension, which only Transformer Engine can import
TUNING = [
    {"product": "qkv_dgrad", "multiprocessors": 4},
    {"product": "proj_fprop", "multiprocessors": 24},
    {"product": "fc2_fprop", "multiprocessors": 0},
]


def buffers_of(recipe, *, has_multicast=True):
    """By product: whether it is a ring, its multiprocessors, if they are kept free, and its direction."""

    def described(is_ring):
        def describe(*args, num_comm_sm, set_sm_margin, comm_type=None, **_):
            return is_ring, num_comm_sm, set_sm_margin, args[4] if is_ring else comm_type

        return describe

    native = {
        "CommOverlap": described(False),
        "CommOverlapP2P": described(True),
        "CommOverlapHelper": MagicMock(),
        "device_supports_multicast": lambda *_: has_multicast,
        "get_stream_priority_range": lambda: (0, -1),
    }
    with (
        rank_of(recipe),
        patch.multiple(tex, **native),
        patch.multiple(base, _ub_communicators=None, _ub_initialized=False),
    ):
        config = transformer_config(recipe, TransformerEngineKernels())
        config.tp_comm_bootstrap_backend = "gloo"
        with patch.object(dist, "new_group", return_value=None):
            allocate_buffers(recipe, config)
        return {name: buffer for (name, _), buffer in base._ub_communicators.items()}


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_tuning_reaches_the_named_buffers_and_no_other(precision):
    def recipe(**tuning):
        spec = {"preset": "llama3_8b", "parallelism": {"tensor": 8, "sequence": True, "context": 1}}
        spec |= {"training": {"precision": precision}, "communication": {"tensorOverlap": True, **tuning}}
        return recipe_of(spec | {"resources": {"nodes": 1}})

    plain, tuned = buffers_of(recipe()), buffers_of(recipe(tensorOverlapTuning=TUNING))

    assert tuned == plain | {
        "qkv_dgrad": (False, 4, False, tex.CommOverlapType.AG),
        "proj_fprop": (False, 24, True, tex.CommOverlapType.RS),
        "fc2_fprop": (True, 1, True, tex.CommOverlapType.RS),
    }
    assert all(plain[entry["product"]] != tuned[entry["product"]] for entry in TUNING)


@pytest.mark.parametrize("has_multicast", [True, False])
def test_a_gpu_without_multicast_maps_its_peers_memory(has_multicast):
    spec = {"preset": "llama3_8b", "parallelism": {"tensor": 8, "sequence": True, "context": 1}}
    recipe = recipe_of(spec | {"resources": {"nodes": 1}, "communication": {"tensorOverlap": True}})
    with patch.dict(os.environ):
        assert buffers_of(recipe, has_multicast=has_multicast)
        assert os.environ.get("UB_SKIPMC") == (None if has_multicast else "1")
