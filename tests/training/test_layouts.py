"""The rules, the rank groups and the parameter counts against megatron-core, over random layouts."""

from random import Random

import pytest

from kubetron.parallelism.grid import Grid
from kubetron.parallelism.pipeline import stages_of_rank
from kubetron.planning.parameters import rank_parameters
from kubetron.recipe.layout_string import abbreviate
from kubetron.rules import RULES, moe, parallelism, pipeline
from tests.training.harness import in_worker, recipe_of

ACCEPTED, REFUSED = 150, 150
# Megatron meets the causes of the other rules only in a step, or not at all.
SEEN_WHILE_BUILDING = {
    parallelism.replicas_fill_the_devices,
    parallelism.tensor_ranks_share_each_layer_evenly,
    parallelism.sequence_parallelism_has_tensor_ranks,
    moe.experts_divide_evenly,
    pipeline.interleaving_has_a_pipeline,
    pipeline.layout_string_holds_the_model,
}


def random_model(pick):
    model = {
        "layers": pick([2, 3, 5, 6]),
        "hiddenSize": pick([24, 26]),
        "ffnHiddenSize": pick([24, 24, 18]),
        "attentionHeads": pick([4, 12]),
        "headDim": pick([4, 10]),
        "tiedEmbeddings": pick([False, True]),
        "qkNorm": pick([False, True]),
        "norm": pick(["rmsnorm", "layernorm"]),
        "activation": pick(["swiglu", "gelu"]),
        "mtp": {"layers": pick([0, 0, 1, 2])},
    }
    moe = {"experts": pick([4, 6]), "ffnHiddenSize": pick([12, 6]), "denseLayers": pick([0, 1])}
    moe |= {"sharedFfnHiddenSize": pick([0, 12, 6]), "dispatcher": pick(["alltoall", "allgather"])}
    mla = {"kvRank": pick([8, 6]), "qRank": pick([0, 12, 6]), "ropeHeadDim": 4, "valueHeadDim": pick([0, 6])}
    scaling = pick([{}, {"type": "yarn", "originalContext": 16}])
    latent = {"mla": mla, "kvHeads": model["attentionHeads"], "rope": {"scaling": scaling}}
    return model | pick([{}, {"moe": moe}]) | pick([{"kvHeads": pick([1, 2, 4])}, latent])


def random_layout_string(random, model, count):
    """Empty stages are legal. One in five has a part too few."""
    parts = ["E", *"t" * model["layers"], "m" * model["mtp"]["layers"] + "L"]
    if random.random() < 0.2:
        parts.pop(random.randrange(len(parts)))
    for _ in range(count - 1):
        parts.insert(random.randrange(1, len(parts)), "|")
    return abbreviate("".join(parts).split("|"))


def random_recipe(random):
    pick = random.choice
    model = random_model(pick)
    tensor, context, ranks = pick([1, 2, 2, 3, 4]), pick([1, 1, 2, 3]), pick([1, 2, 2, 3, 4])
    sizes = {"tensor": tensor, "context": context, "pipeline": ranks, "virtualPipeline": pick([1, 1, 2])}
    sizes |= {"sequence": pick([True, True, False]), "expertTensor": pick([1, 2, tensor])}
    sizes["expert"] = pick([1, 2, 3, 4]) if "moe" in model else 1
    if ranks > 1 and pick([False, True]):
        sizes["pipelineLayout"] = random_layout_string(random, model, ranks * sizes["virtualPipeline"])
    devices = tensor * context * ranks * pick([1, 2, 4]) + pick([0] * 9 + [1])
    training = {"globalBatchSize": pick([48, 96, 20]), "microBatchSize": pick([1, 2]), "sequenceLength": 72}
    changes = {"model": model, "parallelism": sizes, "training": training, "resources": {"nodes": devices}}
    return recipe_of(changes)


@pytest.fixture(scope="module")
def drawn():
    """Recipes that the rules accept, and recipes that break exactly one rule, with that rule."""
    random, accepted, refused = Random(2026), [], []
    while len(accepted) < ACCEPTED:
        recipe = random_recipe(random)
        broken = [rule for rule in RULES if any(not problem.is_warning for problem in rule(recipe))]
        if not broken:
            accepted.append((recipe, random.randrange(recipe.resources.devices)))
        elif len(broken) == 1 and broken[0] in SEEN_WHILE_BUILDING:
            refused.append((recipe, broken[0]))
    return accepted, refused[:REFUSED]


def megatrons_view(recipe, rank):
    from megatron.core import parallel_state as state
    from megatron.core.num_microbatches_calculator import ConstantNumMicroBatchesCalculator
    from torch.distributed import get_process_group_ranks

    from tests.rehearsal.meta import as_rank, elements, meta_chunks

    with as_rank(recipe, rank):
        groups = {
            "tensor": state.get_tensor_model_parallel_group(),
            "context": state.get_context_parallel_group(),
            "data": state.get_data_parallel_group(),
            "pipeline": state.get_pipeline_model_parallel_group(),
            "expert_tensor": state.get_expert_tensor_parallel_group(),
            "expert": state.get_expert_model_parallel_group(),
            "expert_data": state.get_expert_data_parallel_group(),
        }
        batch = (recipe.training.global_batch_size, recipe.training.micro_batch_size, groups["data"].size())
        ConstantNumMicroBatchesCalculator(*batch, decrease_batch_size_if_needed=False, rank=rank)
        chunks = meta_chunks(recipe)
        members = {name: get_process_group_ranks(group) for name, group in groups.items()}
        return members, [len(chunk.decoder.layers) for chunk in chunks], elements(chunks)


def views_or_errors(cases):
    answers = []
    for case in cases:
        try:
            answers.append(megatrons_view(*case))
        except Exception as error:
            answers.append(repr(error))
    return answers


def test_what_the_rules_accept_megatron_builds_with_our_groups_stages_and_counts(drawn):
    accepted, _ = drawn
    for (recipe, rank), view in zip(accepted, in_worker(views_or_errors, accepted), strict=True):
        assert not isinstance(view, str), (view, recipe.model, recipe.parallelism)
        groups, layers, parameters = view
        for name, members in groups.items():
            assert members in map(list, Grid.of(recipe).groups(name))
        stage = groups["pipeline"].index(rank)
        assert layers == [parts.count("t") for parts in stages_of_rank(recipe, stage)]
        assert parameters == rank_parameters(recipe, stage), (stage, recipe.model, recipe.parallelism)


def builds_at_every_stage(recipes):
    def first_ranks(grid):
        return range(0, grid.world, max(1, grid.world // grid.pipeline))

    return [
        not any(
            isinstance(views_or_errors([(recipe, rank)])[0], str) for rank in first_ranks(Grid.of(recipe))
        )
        for recipe in recipes
    ]


def test_what_the_rules_refuse_megatron_refuses(drawn):
    _, refused = drawn
    assert {rule for _, rule in refused} == SEEN_WHILE_BUILDING
    built = in_worker(builds_at_every_stage, [recipe for recipe, _ in refused])
    needless = [list(map(str, rule(recipe))) for (recipe, rule), ok in zip(refused, built, strict=True) if ok]
    assert needless == []
