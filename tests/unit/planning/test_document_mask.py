"""What `data.documentMask` does to a plan."""

import numpy as np
import pytest

from kubetron.planning.hardware import GPUS
from kubetron.planning.memory.estimate import memory_by_rank
from kubetron.planning.time import estimate_step, model_flops
from kubetron.planning.time.constants import constants_of
from kubetron.planning.time.device import DeviceCosts
from kubetron.planning.time.flops import share_within_documents
from kubetron.planning.time.layers import busiest_share
from kubetron.recipe.merge import merge
from kubetron.recipe.resolve import find_basis, resolve
from tests.support.recipes import launch_of, tiny


def with_and_without(**changes):
    spec = merge({"preset": "llama3_8b", "resources": {"device": "H100"}}, changes)
    specs = [merge(spec, {"data": {"documentMask": is_on}}) for is_on in (True, False)]
    return [resolve(each, find_basis(each, {}), folder="test") for each in specs]


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_the_scores_of_all_ranks_and_of_the_busiest_are_those_of_drawn_documents(ranks):
    places = np.arange(1024)
    is_start = np.random.default_rng(0).random((1000, len(places))) < 4 / len(places)
    keys_seen = places - np.maximum.accumulate(places * is_start, axis=1) + 1
    parts = keys_seen.reshape(len(keys_seen), 2 * ranks, -1).mean(2) / len(places)
    by_rank = parts[:, :ranks] + parts[:, : ranks - 1 : -1]
    masked, plain = (
        DeviceCosts(recipe, GPUS["H100"].rates, constants_of("H100"), None)
        for recipe in with_and_without(parallelism={"context": ranks})
    )
    assert share_within_documents(masked.recipe) == pytest.approx(by_rank.mean(), rel=0.03)
    assert busiest_share(masked) == pytest.approx(by_rank.max(1).mean(), rel=0.03)
    assert busiest_share(plain) == 1


def test_only_the_scores_within_documents_count_as_model_flops():
    masked, plain = with_and_without()
    tokens = plain.training.global_batch_size * 8192
    causal = 6 * 32 * (2 * 4096) * 8192 / 2 * tokens
    assert model_flops(plain) - model_flops(masked) == pytest.approx(0.623 * causal, rel=1e-3)


@pytest.mark.parametrize("kernels", ["transformerEngine", "torch"])
@pytest.mark.parametrize("context", [1, 2])
def test_a_masked_step_is_shorter(kernels, context):
    masked, plain = with_and_without(training={"kernels": kernels}, parallelism={"context": context})
    assert 0.7 < estimate_step(masked).seconds / estimate_step(plain).seconds < 1


def test_context_ranks_have_room_for_a_document_that_fills_the_sequence():
    masked, plain = (memory_by_rank(each)[0] for each in with_and_without(parallelism={"context": 4}))
    own_keys_and_values = 32 * (8192 / 4) * 2 * 1024 * 2
    assert masked.activations - plain.activations == pytest.approx((4.5 - 1) * own_keys_and_values)


def test_false_is_stored_as_if_it_were_not_there():
    assert (
        launch_of(tiny(data={"documentMask": False})).recipe.to_json() == launch_of(tiny()).recipe.to_json()
    )
