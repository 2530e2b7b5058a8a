import pytest

from kubetron.manifests.render import render
from kubetron.planning.parameters import adapter_parameters
from kubetron.planning.plan import make_plan
from kubetron.recipe import presets
from kubetron.recipe.defaults import History, with_steps
from tests.support.recipes import launch_of, problems_of, recipe_of

DECODERS = [name for name in presets.names() if not name.startswith(("bert", "retro"))]
FORMS = [
    (name, method, variant)
    for name in DECODERS
    for method in ("lora", "none")
    for variant in ("default", *presets.load_fine_tuning(name, method).variants)
]


def tuning(preset="llama3_8b", **sections):
    return {"preset": preset, "task": "finetune", **sections}


@pytest.mark.parametrize(("preset", "method", "variant"), FORMS)
def test_every_form_is_valid_with_no_warning(preset, method, variant):
    launch = launch_of(tuning(preset, peft={"method": method}, variant=variant))
    assert launch.warnings == []
    assert launch.recipe.optimizer.lr == {"lora": 1e-4, "none": 5e-6}[method]
    assert launch.recipe.data.tokenizer.path == launch.recipe.init_from.huggingface


@pytest.mark.parametrize(
    ("method", "variant", "layout", "nodes", "batch"),
    [
        ("lora", "default", "tp4 pp6 vp7 dp1", 3, 6),
        ("lora", "performance", "tp4 pp4 vp4 dp2", 4, 8),
        ("none", "default", "tp8 pp14 dp1", 14, 6),
        ("none", "performance", "tp8 pp16 dp1", 16, 6),
    ],
)
def test_405b_keeps_nvidias_layouts_on_h100s_and_renders(method, variant, layout, nodes, batch):
    launch = launch_of(
        tuning("llama31_405b", peft={"method": method}, variant=variant, resources={"device": "H100"})
    )
    recipe = launch.recipe
    assert (make_plan(recipe).layout, recipe.resources.nodes) == (layout, nodes)
    assert (recipe.training.global_batch_size, recipe.training.sequence_length) == (batch, 2048)
    assert recipe.data.packing == (variant == "performance")
    assert "JobSet" in {manifest["kind"] for manifest in render(launch)}


def test_lora_is_the_default_and_its_size_is_as_counted_by_hand():
    recipe = recipe_of(tuning())
    assert recipe.peft.targets == ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
    assert adapter_parameters(recipe) == 32 * 8 * (4 * 4096 + 6144 + 4096 + 3 * 14336)
    assert make_plan(recipe).checkpoint_bytes == 14 * adapter_parameters(recipe)


def test_the_tokenizer_follows_other_weights_from_the_hub_but_not_a_checkpoint():
    assert recipe_of(tuning(initFrom={"huggingface": "/mine"})).data.tokenizer.path == "/mine"
    recipe = recipe_of(tuning(initFrom={"checkpoint": "/run"}))
    assert (recipe.init_from.huggingface, recipe.data.tokenizer.path) == (None, "meta-llama/Meta-Llama-3-8B")


def test_a_tokenizer_of_ones_own_is_kept():
    assert recipe_of(tuning(data={"tokenizer": {"path": "/instruct"}})).data.tokenizer.path == "/instruct"


def test_a_presets_packing_stays_for_chat_and_goes_for_text():
    for kind, is_packed in (("chat", True), ("text", False)):
        data = {"format": kind, "sources": [{"path": "/a"}]}
        assert recipe_of(tuning(variant="performance", data=data)).data.packing == is_packed


def test_tokens_take_the_place_of_a_presets_steps_and_are_planned_as_whole_ones():
    training = recipe_of(tuning(training={"tokens": 128 * 2048 * 10 + 1})).training
    assert (training.steps, training.planned_steps) == (0, 11)


def test_epochs_take_the_place_of_a_presets_steps_and_leave_the_decay_open():
    recipe = recipe_of(tuning(training={"epochs": 2}, schedule={"type": "wsd"}))
    assert (recipe.training.steps, recipe.schedule.decay_steps) == (0, 0)
    settled = with_steps(recipe, 300, History()).schedule
    assert (settled.decay_steps, settled.cooldown_steps) == (300, 30)


@pytest.mark.parametrize(
    ("edit", "field"),
    [
        ({"rank": 4}, "rank"),
        ({"alpha": 4}, "alpha"),
        ({"targets": ["linear_qkv"]}, "targets"),
        ({"method": "none"}, "method"),
    ],
)
def test_an_adapters_shape_cannot_be_edited(edit, field):
    (problem,) = problems_of(tuning(peft=edit), history=History(recipe_of(tuning())))
    assert problem.startswith(f"spec.peft.{field}: it cannot change after launch")


def test_an_adapters_dropout_can():
    assert recipe_of(tuning(peft={"dropout": 0.1}), history=History(recipe_of(tuning()))).peft.dropout == 0.1
