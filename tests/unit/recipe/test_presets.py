import pytest

from kubetron.planning.parameters import total_parameters
from kubetron.planning.plan import make_plan
from kubetron.planning.time import estimate_step
from kubetron.recipe import presets
from tests.support.recipes import launch_of, recipe_of

PUBLISHED_PARAMETERS = {
    "bert_110m": 109_512_762,  # counted from its dimensions: no checkpoint of this style is published
    "deepseek_v2_lite": 15_706_484_224,
    "deepseek_v3": 671_026_419_200,
    "deepseek_v3_32nodes": 671_026_419_200,
    "llama31_405b": 405_853_388_800,
    "llama31_70b": 70_553_706_496,
    "llama31_8b": 8_030_261_248,
    "llama32_1b": 1_235_814_400,
    "llama3_70b": 70_553_706_496,
    "llama3_8b": 8_030_261_248,
    "llama3_8b_16k": 8_030_261_248,
    "llama3_8b_64k": 8_030_261_248,
    "mixtral_8x7b": 46_702_792_704,
    "qwen3_235b_a22b": 235_093_634_560,
    "qwen3_30b_a3b": 30_532_122_624,
    "qwen3_8b": 8_190_735_360,
    "retro": 116_570_112,  # counted from its dimensions too
}
# On each H100, from Megatron-Bridge's performance summaries.
NVIDIAS_TOKENS_A_SECOND = {
    "llama3_8b": 14_451,
    "llama3_70b": 1_664,
    "llama31_405b": 326,
    "deepseek_v3": 1_297,
    "qwen3_30b_a3b": 8_826,
    "qwen3_235b_a22b": 1_712,
}
VARIANT_NAMES = ("default", "performance", "fp8")
VARIANTS = [
    (name, variant) for name in presets.names() for variant in ("default", *presets.load(name).variants)
]


@pytest.mark.parametrize(("preset", "variant"), VARIANTS)
def test_every_variant_is_valid_with_no_warning(preset, variant):
    assert launch_of({"preset": preset, "variant": variant}).warnings == []


@pytest.mark.parametrize(("preset", "published"), PUBLISHED_PARAMETERS.items())
def test_the_parameter_count_is_the_published_one(preset, published):
    assert make_plan(recipe_of({"preset": preset})).parameters == published


def test_bert_in_hugging_faces_style_has_its_published_count():
    spec = {"preset": "bert_110m", "model": {"bert": {"style": "huggingface"}}}
    assert make_plan(recipe_of(spec)).parameters == 110_106_428


def test_retros_cross_attention_follows_a_shallower_model():
    retro = recipe_of({"preset": "retro", "model": {"layers": 5, "retro": {"encoderLayers": 2}}}).model.retro
    assert (retro.encoder_cross_attention, retro.decoder_cross_attention) == ([1], [3, 4])


def test_only_a_retro_recipe_stores_that_section_so_other_hashes_stay():
    assert "retro" not in recipe_of({"preset": "llama3_8b"}).to_json()["model"]
    assert recipe_of({"preset": "retro"}).to_json()["model"]["retro"]["chunkSize"] == 64


@pytest.mark.parametrize("preset", sorted(set(presets.names()) - {"bert_110m", "retro"}))
def test_both_variants_are_predicted_faster_than_the_default_and_train_its_model(preset):
    default, *tuned = (recipe_of({"preset": preset, "variant": name}) for name in VARIANT_NAMES)
    assert [recipe.training.precision for recipe in (default, *tuned)] == ["bf16", "bf16", "fp8"]
    for recipe in tuned:
        assert speed_of(recipe) >= speed_of(default)
        assert total_parameters(recipe) == total_parameters(default)
    assert not tuned[1].model.moe.capacity_factor


@pytest.mark.parametrize(("preset", "published"), NVIDIAS_TOKENS_A_SECOND.items())
def test_fp8_is_predicted_near_nvidias_figure_and_needs_no_deep_ep(preset, published):
    recipe = recipe_of({"preset": preset, "variant": "fp8"})
    assert speed_of(recipe) >= 0.9 * published
    assert recipe.model.moe.dispatcher != "flex"


def speed_of(recipe):
    return estimate_step(recipe, "H100").tokens_per_second_per_device


def test_a_variants_expert_overlap_gives_way_to_the_users_layout():
    spec = {"preset": "qwen3_235b_a22b", "variant": "fp8"}
    assert recipe_of(spec).communication.expert_overlap
    assert not recipe_of(spec | {"parallelism": {"virtualPipeline": 1}}).communication.expert_overlap


def test_asking_for_expert_overlap_turns_a_presets_shared_expert_overlap_off():
    launch = launch_of({"preset": "deepseek_v2_lite", "communication": {"expertOverlap": True}})
    assert launch.recipe.communication.expert_overlap
    assert not launch.recipe.model.moe.shared_expert_overlap


def test_a_variant_lies_over_its_preset_and_under_the_recipe():
    recipe = recipe_of({"preset": "llama31_405b", "variant": "performance", "training": {"gcEverySteps": 7}})
    assert (recipe.communication.tensor_overlap, recipe.communication.defer_limit) == (True, 50)
    assert recipe.training.gc_every_steps == 7


def test_a_presets_deferred_gradients_wait_until_the_overlapped_reduction_is_off():
    spec = {"preset": "llama31_405b", "variant": "performance"}
    assert not recipe_of(spec).communication.defer_embedding_grad
    assert recipe_of(
        spec | {"communication": {"overlapGradReduce": False}}
    ).communication.defer_embedding_grad


def test_turning_evaluation_off_does_not_give_up_the_best_checkpoints():
    assert recipe_of({"preset": "llama3_8b", "evaluation": {"everySteps": 0}}).checkpoint.keep_best == 10


def test_a_variant_that_a_preset_lacks_draws_a_warning():
    (warning,) = launch_of({"preset": "bert_110m", "variant": "performance"}).warnings
    assert warning.startswith("spec.variant: bert_110m has no performance settings")


def test_what_the_torch_kernels_lack_of_a_preset_is_dropped_with_a_warning():
    launch = launch_of({"preset": "deepseek_v3", "training": {"kernels": "torch"}})
    assert not launch.recipe.optimizer.precision_aware
    assert {warning.partition(":")[0] for warning in launch.warnings} == {
        "spec.model.moe.groupedGemm",
        "spec.model.moe.permuteFusion",
        "spec.optimizer.precisionAware",
    }


def test_turning_a_part_off_drops_all_that_the_preset_said_of_it():
    off = {"moe": {"experts": 0}, "mla": {"kvRank": 0}, "mtp": {"layers": 0}}
    recipe = recipe_of({"preset": "deepseek_v3", "model": off})
    assert (recipe.parallelism.expert, recipe.model.moe.dense_layers, recipe.model.rope.scaling.type) == (
        1,
        0,
        "none",
    )


def test_fsdp_takes_the_place_of_a_presets_pipeline():
    spec = {"preset": "deepseek_v3", "parallelism": {"fsdp": True}}
    assert make_plan(recipe_of(spec)).layout == "tp2 ep64 etp1 dp512"


def test_the_flex_dispatchers_backend_can_be_chosen():
    passed = {"transformer": {"moe_flex_dispatcher_backend": "hybridep"}}
    spec = {"preset": "deepseek_v3", "model": {"moe": {"dispatcher": "flex"}}, "megatron": passed}
    assert launch_of(spec).warnings == []
