import pytest

from kubetron.recipe.follow import History
from kubetron.rules import RULES
from tests.support.recipes import launch_of, problems_of, recipe_of, tiny


def on(devices, model=None, training=None, **parallelism):
    return tiny(
        resources={"devicesPerNode": devices}, parallelism=parallelism, model=model, training=training
    )


def text(**data):
    return tiny(data={"format": "text", "sources": [{"path": "/a"}], "tokenizer": {"type": "bytes"}} | data)


LAYOUT = "spec.parallelism.pipelineLayout"
CASES = [
    (
        {"preset": "llama31_405b", "resources": {"nodes": 40}},
        "spec.resources.nodes: 40 x 8 = 320 devices is not a multiple of tensor x pipeline x context"
        " = 8 x 8 x 4 = 256; use 32 or 64 nodes, or change spec.parallelism",
    ),
    (
        on(3),
        "spec.training.globalBatchSize: 8 is not a multiple of microBatchSize x data-parallel size"
        " = 1 x 3 = 3; use 6 or 9",
    ),
    (
        on(2, training={"globalBatchSize": 3}, pipeline=2, virtualPipeline=2),
        "spec.training.globalBatchSize: it gives 3 / (1 x 1) = 3 microbatches, and interleaving needs a"
        " multiple of the 2 pipeline ranks; use 2 or 4, or set parallelism.virtualPipeline to 1",
    ),
    (on(8, tensor=8), "spec.parallelism.tensor: 4 attention heads cannot be shared evenly by 8 ranks; use 4"),
    (
        on(4, {"attentionHeads": 12, "kvHeads": 6, "headDim": 8}, tensor=4),
        "spec.parallelism.tensor: 6 key-value heads cannot be shared evenly by 4 ranks; use 2",
    ),
    (
        on(4, {"ffnHiddenSize": 66}, tensor=4),
        "spec.parallelism.tensor: an ffnHiddenSize of 66 cannot be shared",
    ),
    (
        on(8, {"attentionHeads": 8, "kvHeads": 1, "headDim": 2}, tensor=8),
        "spec.parallelism.tensor: the 20 rows of the query, key and value projection",
    ),
    (on(1, sequence=True), "spec.parallelism.sequence: it splits tokens"),
    (
        on(2, training={"sequenceLength": 18}, context=2),
        "spec.training.sequenceLength: 18 is not a multiple of 2 x context = 2 x 2 = 4; use 16 or 20",
    ),
    (
        on(4, training={"sequenceLength": 18}, tensor=4, sequence=True),
        "spec.training.sequenceLength: 18 is not a multiple of context x tensor = 1 x 4 = 4; use 16 or 20",
    ),
    (
        on(1, {"hiddenSize": 34}),
        "spec.model.hiddenSize: 34 cannot be shared evenly by 4 attention heads; use 32 or 36",
    ),
    (on(1, {"headDim": 7}), "spec.model.headDim: rotary positions turn pairs"),
    (
        on(1, {"kvHeads": 3}),
        "spec.model.kvHeads: 4 attention heads cannot be shared evenly by 3 key-value heads",
    ),
    (on(1, virtualPipeline=2), "spec.parallelism.virtualPipeline: 2 chunks cannot be interleaved on 1"),
    (
        on(8, pipeline=8),
        "spec.parallelism.pipeline: pipeline x virtualPipeline = 8 x 1 = 8 stages is more than",
    ),
    (
        on(2, pipeline=2, virtualPipeline=4),
        "spec.parallelism.virtualPipeline: pipeline x virtualPipeline = 2 x 4",
    ),
    (on(2, pipeline=2, pipelineLayout="Ett | ttL"), f"{LAYOUT}: ' ' is out of place"),
    (on(2, pipeline=2, pipelineLayout="E((t)*2|)*2L"), f"{LAYOUT}: '(' is out of place"),
    (on(2, pipeline=2, pipelineLayout="Et|t|ttL"), f"{LAYOUT}: 3 stages cannot be shared evenly by 2"),
    (on(2, pipeline=2, virtualPipeline=2, pipelineLayout="Ett|ttL"), f"{LAYOUT}: it has 2 stages"),
    (on(2, pipeline=2, pipelineLayout="|Et*4L"), f"{LAYOUT}: the embedding must come first"),
    (on(2, pipeline=2, pipelineLayout="Ett|tLt"), f"{LAYOUT}: the loss must come last"),
    (on(2, pipeline=2, pipelineLayout="Ett|tL"), f"{LAYOUT}: it places 3 layers, and the model has 4"),
    (on(2, pipeline=2, pipelineLayout="Ett|ttmL"), f"{LAYOUT}: it places 1 multi-token prediction layers"),
    (
        tiny(training={"kernels": "transformerEngine"}),
        "spec.training.kernels: Transformer Engine needs a GPU",
    ),
    (
        tiny(training={"recompute": {"granularity": "selective", "layers": 1}}),
        "spec.training.recompute.layers: ",
    ),
    (tiny(communication={"overlapParamGather": True}), "spec.communication.overlapParamGather: it needs"),
    (tiny(schedule={"warmupSteps": 3, "decaySteps": 3}), "spec.schedule.decaySteps: step 3 is within"),
    (tiny(schedule={"type": "wsd", "cooldownSteps": 5}), "spec.schedule.cooldownSteps: 5 is more than"),
    (tiny(schedule={"cooldownSteps": 1}), "spec.schedule.cooldownSteps: a cosine schedule has no cooldown"),
    (tiny(data={"sources": [{"path": "/a"}]}), "spec.data.format: mock would ignore data.sources"),
    (text(sources=[]), "spec.data.sources: format text has nothing to read"),
    (text(sources=[{}]), "spec.data.sources[0]: it needs either path or sample"),
    (text(sources=[{"path": "/a", "weight": 1}, {"path": "/b"}]), "spec.data.sources[1].weight: "),
    (text(split=[0, 1, 1]), "spec.data.split: it leaves nothing to train on"),
    (text(split=[1, 0, 0]) | {"evaluation": {"everySteps": 1}}, "spec.evaluation.everySteps: "),
    (text(tokenizer={}), "spec.data.tokenizer.type: text needs a tokenizer"),
    (text(tokenizer={"type": "huggingface"}), "spec.data.tokenizer.path: it is required"),
    (text(tokenizer={"path": "gpt2"}), "spec.data.tokenizer.path: type none reads no files"),
    (
        tiny(model={"vocabSize": 256}, data={"tokenizer": {"type": "bytes"}}),
        "spec.model.vocabSize: 256 is less",
    ),
    (tiny(storage={"claimName": "runs", "size": "1Gi"}), "spec.storage.size: it is for a new claim"),
    *(
        (tiny(storage={"path": path}), "spec.storage.path: ")
        for path in ("../x", "/x", "a/../..", ".", "a\0")
    ),
    (tiny(storage={"accessMode": "ReadWriteOnce"}, resources={"nodes": 2}), "spec.storage.accessMode: "),
    (tiny(env=[{"name": "RANK", "value": "0"}]), "spec.env: RANK is set by Kubetron"),
    (tiny(env=[{"name": "A"}, {"name": "A"}]), "spec.env: A is set 2 times"),
    (tiny(env=[{"name": "A", "value": "", "valueFrom": {}}]), "spec.env: A has both"),
    (tiny(volumes=[{"claimName": "a", "mountPath": "/runs/"}]), "spec.volumes: Kubetron uses /runs itself"),
    (tiny(podTemplate={"nodeSelector": {}}), "spec.podTemplate.nodeSelector: a pod template has only"),
    (tiny(podTemplate={"spec": {"restartPolicy": "Always"}}), "spec.podTemplate.spec.restartPolicy: "),
    (
        tiny(podTemplate={"spec": {"containers": [{"name": "main"}]}}),
        "spec.podTemplate.spec.containers: 'main'",
    ),
]


@pytest.mark.parametrize(("spec", "beginning"), CASES, ids=[beginning[:70] for _, beginning in CASES])
def test_one_mistake_gets_one_problem(spec, beginning):
    (problem,) = problems_of(spec)
    assert problem.startswith(beginning)


def test_every_rule_has_a_case(monkeypatch):
    fired = set()

    def check(recipe):
        found = {rule: list(rule(recipe)) for rule in RULES}
        fired.update(rule for rule, problems in found.items() if problems)
        return [problem for problems in found.values() for problem in problems]

    monkeypatch.setattr("kubetron.planning.prepare.check", check)
    for spec, _ in CASES:
        problems_of(spec)
    assert [rule.check.__name__ for rule in RULES if rule not in fired] == []


def test_all_problems_come_at_once():
    spec = on(2, training={"sequenceLength": 17}, tensor=3, context=2) | {"data": {"format": "text"}}
    fields = {problem.partition(":")[0].removeprefix("spec.") for problem in problems_of(spec)}
    assert fields == {
        "resources.nodes",
        "parallelism.tensor",
        "training.sequenceLength",
        "data.sources",
        "data.tokenizer.type",
    }


def test_fewer_key_value_heads_than_tensor_ranks_are_legal():
    assert recipe_of(on(4, {"kvHeads": 2}, tensor=4)).parallelism.tensor == 4


def test_a_short_run_and_a_small_claim_draw_warnings():
    claim, warm_up = sorted(
        launch_of({"preset": "llama3_8b", "training": {"steps": 9}, "storage": {"size": "100G"}}).warnings,
        reverse=True,
    )
    assert claim.startswith("spec.storage.size: 100G is less than 3 checkpoints")
    assert warm_up.startswith("spec.schedule.warmupSteps: the run ends at step 9")


@pytest.mark.parametrize(
    ("edit", "field"),
    [
        ({"model": {"layers": 2}}, "model.layers"),
        ({"data": {"tokenizer": {"type": "bytes"}}}, "data.tokenizer.type"),
        ({"storage": {"path": "elsewhere"}}, "storage.path"),
        ({"scheduling": {"backend": "job"}}, "scheduling.backend"),
    ],
)
def test_some_edits_are_forbidden_after_launch(edit, field):
    (problem,) = problems_of(tiny(**edit), history=History(recipe_of(tiny())))
    assert problem.startswith(f"spec.{field}: it cannot change after launch")


def test_a_backend_must_be_installed():
    (problem,) = problems_of(tiny(scheduling={"backend": "jobset"}), backends=["job"])
    assert (
        problem
        == "spec.scheduling.backend: this cluster does not have jobset; install it, or use auto or job"
    )
