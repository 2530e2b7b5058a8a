from kubetron.recipe.defaults import History
from kubetron.recipe.pod_template import strategic_merge
from tests.support.recipes import problems_of, recipe_of, tiny


def test_a_recipe_overrides_its_profile_which_overrides_its_preset():
    profile = {
        "defaults": {"image": "platform:1", "recovery": {"maxRestarts": 9}, "resources": {"device": "H100"}}
    }
    recipe = recipe_of({"preset": "llama3_8b", "image": "mine:2", "model": {"layers": 4}}, profile)
    assert (recipe.image, recipe.recovery.max_restarts, recipe.resources.device) == ("mine:2", 9, "H100")
    assert (recipe.model.layers, recipe.model.hidden_size) == (4, 4096)


def test_a_profiles_node_size_keeps_a_presets_gpu_count():
    resources = recipe_of(
        {"preset": "llama31_405b"}, {"defaults": {"resources": {"devicesPerNode": 4}}}
    ).resources
    assert (resources.nodes, resources.devices_per_node) == (128, 4)


def test_the_gpu_count_is_kept_when_the_recipe_overrides_the_profiles_node_size():
    spec = {"preset": "llama31_405b", "resources": {"devicesPerNode": 8}}
    assert recipe_of(spec, {"defaults": {"resources": {"devicesPerNode": 4}}}).resources.devices == 512


def test_a_cpu_recipe_takes_none_of_a_profiles_gpus():
    profile = {"defaults": {"resources": {"device": "H100", "resourceName": "nvidia.com/gpu"}}}
    assert recipe_of(tiny(), profile).resources.resource_name is None


def test_a_profile_cannot_put_all_runs_in_one_folder():
    (problem,) = problems_of(tiny(), {"defaults": {"storage": {"path": "team"}}})
    assert problem.startswith("spec.profile: in its defaults.storage.path, every run would share")


def test_a_profile_cannot_say_what_to_train():
    (problem,) = problems_of(tiny(), {"defaults": {"training": {"steps": 1}}})
    assert problem.startswith("spec.profile: in its defaults.training, there is no such field")


def test_variables_merge_by_name_and_volumes_by_mount_path():
    profile = {
        "env": [{"name": "A", "value": "1"}, {"name": "B", "valueFrom": {"secretKeyRef": {}}}],
        "volumes": [
            {"claimName": "old", "mountPath": "/data"},
            {"claimName": "models", "mountPath": "/models"},
        ],
    }
    spec = tiny(env=[{"name": "B", "value": "2"}], volumes=[{"claimName": "new", "mountPath": "/data"}])
    recipe = recipe_of(spec, {"defaults": profile})
    assert [variable.to_json() for variable in recipe.env] == [
        {"name": "A", "value": "1"},
        {"name": "B", "value": "2"},
    ]
    assert {volume.mount_path: volume.claim_name for volume in recipe.volumes} == {
        "/models": "models",
        "/data": "new",
    }


def test_another_kind_of_storage_drops_the_profiles():
    named, made = {"claimName": "runs"}, {"size": "9Gi", "storageClassName": "fast"}
    assert recipe_of(tiny(storage=made), {"defaults": {"storage": named}}).storage.claim_name is None
    storage = recipe_of(tiny(storage=named), {"defaults": {"storage": made}}).storage
    assert storage.to_json() == {"claimName": "runs", "path": "team/first"}


def test_null_is_unset_as_it_is_to_kubectl():
    assert (
        recipe_of({"preset": "llama3_8b", "parallelism": {"context": None}, "data": None}).parallelism.context
        == 2
    )


def test_a_presets_options_follow_the_sizes_that_a_user_sets():
    spec = {
        "preset": "llama31_405b",
        "parallelism": {"tensor": 1, "pipeline": 1},
        "optimizer": {"distributed": False},
        "checks": {"memory": "warn"},
    }
    recipe = recipe_of(spec | {"data": {"split": [1, 0, 0]}})
    assert (recipe.parallelism.sequence, recipe.parallelism.virtual_pipeline) == (False, 1)
    assert not recipe.communication.overlap_param_gather
    assert recipe.evaluation.every_steps == 0


def test_the_chunks_follow_a_layout_string():
    spec = tiny(resources={"devicesPerNode": 2}, parallelism={"pipeline": 2, "pipelineLayout": "Et|t|t|tL"})
    assert recipe_of(spec).parallelism.virtual_pipeline == 2


def test_a_presets_warm_up_may_outlast_the_run():
    schedule = recipe_of({"preset": "llama3_8b", "training": {"steps": 10}}).schedule
    assert (schedule.warmup_steps, schedule.decay_steps) == (2000, 2001)


def test_an_extended_run_keeps_its_decay_and_a_shortened_one_does_not():
    def decay(steps):
        return recipe_of(
            tiny(training={"steps": steps}), history=History(decay_steps=100)
        ).schedule.decay_steps

    assert (decay(200), decay(50)) == (100, 50)


def test_a_resolved_recipe_resolves_to_itself():
    resolved = recipe_of(
        {"preset": "llama31_405b", "training": {"recompute": {"granularity": "full"}}}
    ).to_json()
    assert recipe_of(resolved).to_json() == resolved


def test_two_pod_templates_merge_into_one_that_does_what_both_would():
    pod = {"volumes": [{"name": "a", "emptyDir": {}}, {"name": "b"}], "securityContext": {"fsGroup": 1}}
    first = {"volumes": [{"name": "b", "$patch": "delete"}], "securityContext": {"$patch": "delete"}}
    second = {"volumes": [{"name": "a", "nfs": {}}], "securityContext": {"runAsUser": 2}}
    in_turn = strategic_merge(strategic_merge(pod, first), second)
    assert in_turn == {"volumes": [{"name": "a", "nfs": {}}], "securityContext": {"runAsUser": 2}}
    assert strategic_merge(pod, strategic_merge(first, second, keep_directives=True)) == in_turn
