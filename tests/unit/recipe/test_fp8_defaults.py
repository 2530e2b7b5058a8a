from kubetron.controller.policy.launch_check import resolve_launch
from kubetron.objects.recipe import RecipeResource
from kubetron.recipe.defaults import AMAX_HISTORY, History
from kubetron.recipe.launch import launch_hash
from kubetron.recipe.merge import merge
from kubetron.recipe.schema.spec import Recipe
from tests.stored.replay import V1, read_json
from tests.support.recipes import launch_of, recipe_of

FP8 = {"preset": "llama32_1b", "training": {"precision": "fp8"}}
DELAYED = {"training": {"fp8": {"scaling": "delayed"}}}


def scaling_of(recipe):
    return recipe.training.fp8.scaling, recipe.megatron.transformer


def as_first_released(recipe):
    return Recipe.model_validate(merge(recipe.to_json(), DELAYED))


def test_a_new_run_scales_tensorwise_or_by_a_long_history():
    assert scaling_of(recipe_of(FP8)) == ("tensorwise", {})
    assert scaling_of(recipe_of(merge(FP8, DELAYED))) == ("delayed", AMAX_HISTORY)
    own = {"fp8_amax_history_len": 16}
    assert scaling_of(recipe_of(FP8 | {"megatron": {"transformer": own}})) == ("delayed", AMAX_HISTORY | own)


def test_a_run_keeps_the_scaling_and_the_history_that_it_began_with():
    for before in (recipe_of(FP8), recipe_of(merge(FP8, DELAYED)), as_first_released(recipe_of(FP8))):
        for history in (History(launched=before), History(stored=before)):
            assert scaling_of(launch_of(FP8, history=history).recipe) == scaling_of(before)


def test_a_run_that_moves_to_fp8_gets_the_default():
    history = History(stored=recipe_of({"preset": "llama32_1b"}))
    assert scaling_of(launch_of(FP8, history=history).recipe) == ("tensorwise", {})


def test_a_delayed_run_whose_configmap_is_lost_is_the_same_launch():
    body, profile = (read_json(V1 / "cluster" / name) for name in ("llama/recipe.json", "profile.json"))
    body["spec"]["training"] = {"precision": "fp8"}
    new = resolve_launch(RecipeResource.of(body), None, profile, ["jobset"]).recipe
    body["status"]["launch"]["hash"] = stored = launch_hash(as_first_released(new), sets_decay=False)
    launch = resolve_launch(RecipeResource.of(body), None, profile, ["jobset"])
    assert (scaling_of(new), scaling_of(launch.recipe)) == (("tensorwise", {}), ("delayed", {}))
    assert launch.hash == stored
