"""The experts must divide over their ranks, and the router must have enough to choose from."""

from kubetron.recipe.features import expert_overlap_obstacles
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems, nearest_divisors, rule


@rule
def experts_divide_evenly(recipe: Recipe) -> Problems:
    moe, sizes = recipe.model.moe, recipe.parallelism
    if sizes.expert > 1 and not moe.experts:
        yield Problem(
            "parallelism.expert", "the model has no experts", "set it to 1, or set model.moe.experts"
        )
    if moe.experts % sizes.expert:
        yield Problem(
            "parallelism.expert",
            f"{moe.experts} experts cannot be shared evenly by {sizes.expert} ranks",
            f"use {nearest_divisors(moe.experts, sizes.expert)}",
        )
    if moe.experts and moe.ffn_hidden_size % sizes.expert_tensor:
        yield Problem(
            "parallelism.expertTensor",
            f"experts of width {moe.ffn_hidden_size} cannot be split by {sizes.expert_tensor} ranks",
            f"use {nearest_divisors(moe.ffn_hidden_size, sizes.expert_tensor)}",
        )


@rule
def experts_under_tensor_parallelism_split_the_sequence(recipe: Recipe) -> Problems:
    sizes = recipe.parallelism
    if recipe.model.moe.experts and sizes.tensor > 1 and not sizes.sequence:
        yield Problem(
            "parallelism.sequence",
            f"each of the {sizes.tensor} tensor-parallel ranks would route the same tokens",
            "set it to true",
        )


@rule
def some_layer_has_experts(recipe: Recipe) -> Problems:
    moe, layers = recipe.model.moe, recipe.model.layers
    if moe.experts and moe.dense_layers >= layers:
        yield Problem(
            "model.moe.denseLayers",
            f"{moe.dense_layers} dense layers leave none of the model's {layers} with experts",
            f"use at most {layers - 1}",
        )


@rule
def router_has_enough_to_choose_from(recipe: Recipe) -> Problems:
    moe = recipe.model.moe
    if not moe.experts:
        return
    reachable = moe.experts // moe.groups * moe.group_top_k
    if moe.experts % moe.groups:
        yield Problem(
            "model.moe.groups",
            f"{moe.experts} experts cannot form {moe.groups} equal groups",
            f"use {nearest_divisors(moe.experts, moe.groups)}",
        )
    elif moe.group_top_k > min(moe.groups, moe.top_k):
        yield Problem(
            "model.moe.groupTopK",
            f"{moe.group_top_k} exceeds the lesser of the {moe.groups} groups and topK, {moe.top_k}",
            f"use at most {min(moe.groups, moe.top_k)}",
        )
    elif moe.top_k > reachable:
        yield Problem(
            "model.moe.topK",
            f"{moe.top_k} is more than experts / groups x groupTopK"
            f" = {moe.experts} / {moe.groups} x {moe.group_top_k} = {reachable}",
            f"use at most {reachable}",
        )


@rule
def routing_options_agree(recipe: Recipe) -> Problems:
    moe = recipe.model.moe
    if not moe.experts:
        return
    if moe.top_k == 1 and moe.score == "softmax" and not moe.pre_softmax:
        message = "a softmax over one chosen expert is always 1, so the router would not learn"
        yield Problem("model.moe.preSoftmax", message, "set it to true")
    if moe.expert_bias and moe.score != "sigmoid":
        yield Problem(
            "model.moe.expertBias", "it needs sigmoid scores", "set it to false, or score to sigmoid"
        )
    if moe.shared_expert_overlap and (moe.dispatcher == "allgather" or not moe.shared_ffn_hidden_size):
        message = "it needs shared experts, and the alltoall or flex dispatcher"
        yield Problem("model.moe.sharedExpertOverlap", message, "set it to false")
    ranks = recipe.parallelism.expert * recipe.parallelism.expert_tensor
    if moe.dispatcher == "flex" and ranks == 1 and not recipe.has_torch_kernels:
        message = "DeepEP sends tokens between ranks, and each rank holds all the experts"
        yield Problem("model.moe.dispatcher", message, "use alltoall, or raise parallelism.expert")


@rule
def experts_traffic_can_be_overlapped(recipe: Recipe) -> Problems:
    if recipe.communication.expert_overlap:
        for obstacle, fix in expert_overlap_obstacles(recipe):
            yield Problem("communication.expertOverlap", obstacle, f"turn it off, or {fix}")


@rule
def experts_can_be_padded(recipe: Recipe) -> Problems:
    moe = recipe.model.moe
    if not (moe.experts and moe.pad_to_capacity):
        return
    obstacles = [
        (not moe.capacity_factor, "there is no capacity", "set capacityFactor"),
        (
            moe.capacity_factor * moe.top_k > moe.experts,
            "the capacity is more than all the tokens",
            f"capacityFactor to at most experts / topK = {moe.experts} / {moe.top_k}",
        ),
        (moe.dispatcher == "flex", "DeepEP cannot pad", "dispatcher to alltoall"),
        (
            moe.expert_bias,
            "padded experts look equally busy, so their bias would never move",
            "expertBias to false",
        ),
    ]
    for applies, message, other_fix in obstacles:
        if applies:
            yield Problem("model.moe.padToCapacity", message, f"set it to false, or {other_fix}")
