"""Made v1/, with the source of commit 04abfab. It is kept as a record: see README.md.

From a checkout of that commit, with this folder as it was first committed:

    unshare --uts sh -c 'hostname workstation && .venv/bin/python -m tests.stored.make'

Run folders record their absolute path and the host's name, so both are neutral ones.
"""

# isort: skip_file
# The imports are those of that commit, and stay as they are.
import asyncio
import json
import os
import random
import shutil
import signal
import subprocess
import tarfile
import tempfile
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import UUID

import psutil
import yaml

from kubetron.controller.admit import admit
from kubetron.controller.decide import decide
from kubetron.controller.gangs.register import Register
from kubetron.controller.gangs.tickets import Assignment
from kubetron.controller.observation import Admission, Observation
from kubetron.controller.pod_records import Pod
from kubetron.controller.records import RecipeResource, Workload
from kubetron.manifests.names import launch_labels
from kubetron.manifests.render import render, scheduling_for
from kubetron.manifests.workload import WORKLOAD_TYPES, pod_spec
from kubetron.placement.achieved import assess
from kubetron.placement.cluster import Node, pod_requests
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.runtime import BACKENDS
from kubetron.report import Activity, Cause, Fault, Progress, Report, Restarts, SavedCheckpoint
from kubetron_trainer.launcher.roster import Roster
from tests.stored import replay
from tests.stored.replay import RUNS, V1, command
from tests.training.harness import in_worker

WORKSPACE = Path("/tmp/workspace")
STEPS = 12
WORDS = ["ash", "birch", "cedar", "elm", "fir", "larch", "oak", "pine", "rowan", "yew", "grows", "falls"]
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

MODEL = {"layers": 1, "hiddenSize": 16, "ffnHiddenSize": 24, "attentionHeads": 2, "vocabSize": 320}
TRAINING = {"steps": STEPS, "globalBatchSize": 4, "microBatchSize": 2, "sequenceLength": 16}
COMMON = {
    "resources": {"device": "cpu"},
    "optimizer": {"lr": 0.01},
    "schedule": {"warmupSteps": 2},
    "evaluation": {"everySteps": 6, "batches": 1},
    "logging": {"everySteps": 1, "tensorboard": False},
}
LOCAL = {
    "pretraining": {
        "resources": {"device": "cpu", "devicesPerNode": 2},
        "model": MODEL | {"layers": 2, "kvHeads": 1, "hiddenDropout": 0.1, "attentionDropout": 0.1},
        "training": TRAINING | {"microBatchSize": 1, "precision": "fp32"},
        "optimizer": {"lr": 0.01, "distributed": True},
        "data": {
            "format": "indexed",
            "sources": [{"path": "tokens/web", "weight": 0.7}, {"path": "tokens/news", "weight": 0.3}],
            "split": [80, 20, 0],
        },
        "checkpoint": {"everySteps": 3, "keepLast": 2, "async": False},
        "logging": {"everySteps": 1},
    },
    "lora": {
        "initFrom": {"huggingface": "./base"},
        "model": MODEL | {"layers": 2, "kvHeads": 1},
        "peft": {"method": "lora", "rank": 2, "alpha": 6, "dropout": 0.1},
        "training": TRAINING | {"sequenceLength": 96, "precision": "bf16"},
        "data": {"format": "chat", "sources": [{"path": "text/chats.jsonl"}], "split": [80, 20, 0]},
    },
    "bert": {
        "model": MODEL
        | {"family": "bert", "vocabSize": 64, "bert": {"style": "huggingface", "maxPositions": 32}},
        "training": TRAINING | {"sequenceLength": 32, "precision": "fp32"},
        "data": {
            "format": "text",
            "sources": [{"path": "text/web.jsonl"}],
            "split": [80, 20, 0],
            "tokenizer": {"type": "wordpiece", "path": "./wordpiece"},
        },
        "checkpoint": {"everySteps": 3, "async": False},
        "recovery": {"maxRestarts": 0},
    },
    "retro": {
        "model": MODEL
        | {
            "family": "retro",
            "vocabSize": 257,
            "retro": {
                "chunkSize": 4,
                "encoderLayers": 1,
                "encoderCrossAttention": [0],
                "decoderCrossAttention": [0],
            },
        },
        "training": TRAINING | {"precision": "fp16", "lossScale": {"initial": 16, "growthInterval": 3}},
        "data": {
            "format": "retro",
            "sources": [{"path": "index"}],
            "split": [80, 20, 0],
            "tokenizer": {"type": "bytes"},
        },
    },
}

# What befalls each run whenever it reaches step 4, and the command's exit code. A kill is of a worker.
ENDINGS = {
    "pretraining": (["kill", "stop"], 143),
    "lora": (["stop"], 143),
    "bert": (["kill"], 1),
    "retro": (["stop"], 143),
}

PROFILE = {
    "defaults": {"image": "registry.example.com/kubetron-trainer:0.1.0"},
    "topology": [
        {"name": "spine", "nodeLabel": "example.com/spine"},
        {"name": "leaf", "nodeLabel": "example.com/leaf"},
    ],
}
CORPUS = [{"claimName": "corpus", "mountPath": "/data", "readOnly": True}]
IN_CLUSTER = {
    "llama": {
        "preset": "llama3_8b",
        "resources": {"nodes": 4, "device": "H100"},
        "volumes": CORPUS,
        "data": {
            "format": "indexed",
            "sources": [{"path": "/data/web", "weight": 0.7}, {"path": "/data/code", "weight": 0.3}],
        },
        "env": [{"name": "NCCL_IB_HCA", "value": "mlx5"}],
        "podTemplate": {"spec": {"tolerations": [{"key": "example.com/training", "operator": "Exists"}]}},
        "scheduling": {"backend": "jobset"},
    },
    "deepseek": {
        "preset": "deepseek_v2_lite",
        "storage": {"claimName": "runs"},
        "scheduling": {"backend": "jobset"},
    },
    "lora": {
        "preset": "llama31_405b",
        "task": "finetune",
        "resources": {"device": "H100"},
        "huggingface": {"tokenSecretRef": {"name": "hf", "key": "token"}},
        "export": {"lora": "adapter"},
        "storage": {"claimName": "runs"},
        "scheduling": {"backend": "pytorchjob", "placer": "scheduler"},
    },
    "bert": {"preset": "bert_110m", "scheduling": {"backend": "job"}},
    "retro": {"preset": "retro", "scheduling": {"backend": "job"}},
}
LABELS = {"deepseek": {"kueue.x-k8s.io/queue-name": "research"}}
CREATED = datetime(2026, 1, 1, tzinfo=UTC)

draw = random.Random(0)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1) + "\n")


def resource(name, spec, **metadata):
    head = {"apiVersion": "kubetron.dev/v1alpha1", "kind": "TrainingRecipe"}
    return head | {"metadata": {"name": name, **metadata}, "spec": spec}


def kubetron(*arguments):
    subprocess.run(command(*arguments), cwd=WORKSPACE, check=True)


def sentences(count):
    return " ".join(
        " ".join(draw.choices(WORDS, k=draw.randint(3, 6))).capitalize() + "." for _ in range(count)
    )


def chat():
    roles = ["system"] * draw.randint(0, 1) + ["user", "assistant"] * draw.randint(1, 2)
    return {"messages": [{"role": role, "content": sentences(1)} for role in roles]}


def write_texts():
    (WORKSPACE / "text").mkdir(parents=True)
    for name, records in {
        "web": [{"text": sentences(draw.randint(2, 5))} for _ in range(30)],
        "news": [{"text": sentences(draw.randint(2, 4))} for _ in range(8)],
        "chats": [chat() for _ in range(40)],
    }.items():
        (WORKSPACE / f"text/{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    (WORKSPACE / "wordpiece").mkdir()
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS[:-2], "grow", "fall", "##s"]
    (WORKSPACE / "wordpiece/vocab.txt").write_text("\n".join(pieces) + "\n")


def write_models(encoder):
    """The base model with its tokenizer, and a bag of words that finds RETRO's neighbors."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    bpe = ByteLevelBPETokenizer()
    texts = [sentences(200), *["system", "user", "assistant"] * 50]
    bpe.train_from_iterator(texts, 320, special_tokens=["<|start|>", "<|end|>"], show_progress=False)
    rules = Tokenizer.from_str(bpe.to_str())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=rules, eos_token="<|end|>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(WORKSPACE / "base")
    config = LlamaConfig(
        vocab_size=320,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        rms_norm_eps=1e-5,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(WORKSPACE / "base")
    words = StaticEmbedding(rules, embedding_dim=16)
    SentenceTransformer(modules=[words]).save(str(encoder), create_model_card=False)


def write_inputs():
    write_texts()
    in_worker(write_models, WORKSPACE / "encoder")
    (WORKSPACE / "tokens").mkdir()
    for name in ("web", "news"):
        kubetron(
            "data", "prepare", f"text/{name}.jsonl", f"--output=tokens/{name}", "--tokenizer-path=./base"
        )
    wordpiece = ["--tokenizer=wordpiece", "--tokenizer-path=./wordpiece", "--sentences"]
    kubetron("data", "prepare", "text/web.jsonl", "--output=tokens/sentences", *wordpiece)
    options = ["--encoder=./encoder", "--tokenizer=bytes", "--chunk-size=4", "--split=80,20,0"]
    kubetron("data", "retro-index", "text/web.jsonl", "--output=index", *options)
    shutil.rmtree(WORKSPACE / "encoder")
    for name, spec in LOCAL.items():
        (WORKSPACE / f"{name}.yaml").write_text(
            yaml.safe_dump(resource(name, COMMON | spec), sort_keys=False)
        )
    for path in WORKSPACE.rglob("*"):  # the names of caches hash these, and an archive rounds fractions
        os.utime(path, (CREATED.timestamp(), CREATED.timestamp()))


def interrupt(name):
    """Runs the recipe, and says whether it has ended partway as it should."""
    blows, exit_code = ENDINGS[name]
    arguments, blows = command("run", f"{name}.yaml", f"--output={name}"), list(blows)
    with subprocess.Popen(arguments, cwd=WORKSPACE, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            if blows and line.split()[:2] == ["step", f"4/{STEPS}"]:
                if blows.pop(0) == "stop":
                    run.send_signal(signal.SIGTERM)
                else:
                    children = psutil.Process(run.pid).children(recursive=True)
                    next(child for child in children if child.name() == "rank-0").kill()
    return run.returncode == exit_code and replay.position_in(WORKSPACE / name)["step"] < 6


def make_runs():
    for name in RUNS:
        while not interrupt(name):  # the signal races with the steps
            shutil.rmtree(WORKSPACE / name)
    kubetron("run", "lora.yaml", "--output=finished", "--set=export.lora=adapter")
    kubetron("export", "lora", "--lora=adapter", "--output=adapter")
    with tarfile.open(V1 / "workspace.tar.xz", "w:xz") as archive:
        archive.add(WORKSPACE, ".", filter=lambda entry: entry.replace(uname="", gname="", deep=False))


def record_expectations():
    """The resume that the tests watch must equal the command's own resume, and an unbroken run."""
    for name in RUNS:
        start = replay.position_in(WORKSPACE / name)["step"]
        with tempfile.TemporaryDirectory() as scratch:
            found = replay.resume(replay.unpack(Path(scratch)) / name)
        for folder in (name, f"{name}-unbroken"):
            kubetron("run", f"{name}.yaml", f"--output={folder}")
            assert replay.metrics_after(start, WORKSPACE / folder) == found["metrics"]
            assert replay.caches_in(WORKSPACE / folder) == found["caches"]
        write_json(V1 / f"expected/{name}.json", found)
    write_json(V1 / "expected/arithmetic.json", in_worker(replay.probe_arithmetic))


class Recorder:
    async def replace(self, body):
        self.body = body


def new_uid():
    return str(UUID(int=draw.getrandbits(128), version=4))


def report_of(launch):
    """A leader's, some time after a fault."""
    later, steps = CREATED + timedelta(minutes=9), launch.recipe.training.steps
    speed = {"tokens_per_second": 250_000.0, "step_seconds": 4.2, "peak_memory_gib": 61.5, "mfu": 0.41}
    losses = {"loss": 7.25, "validation_loss": 7.5, "loss_curve": "1:11.9 20:9.1 40:7.25"}
    path = f"/runs/{launch.recipe.storage.path}/checkpoints/step-00000030-gen-2"
    fault = Fault(cause=Cause.WORKER_KILLED, message="killed by signal 9", rank=0, node="node-0", time=later)
    return Report(
        identity=launch.identity,
        activity=Activity.TRAINING,
        joined=launch.recipe.resources.nodes,
        progress=Progress(step=40, steps=steps, eta=later + timedelta(seconds=4 * steps), **speed, **losses),
        checkpoint=SavedCheckpoint(step=30, path=path, time=later, trained_seconds=126),
        restarts=Restarts(count=1, by_cause={"WorkerKilled": 1}, lost_steps=3, last=fault),
        kept_seconds=168,
    )


def running_pod(launch, index, node):
    """Only what the operator reads of one."""
    since, kind = (CREATED + timedelta(seconds=5)).isoformat(), WORKLOAD_TYPES[launch.backend]
    labels = launch_labels(launch) | {kind.index_label: str(index)}
    name = f"{launch.owner.name}-{index}"
    container = {"name": CONTAINER, "state": {"running": {"startedAt": since}}}
    return {
        "metadata": {"name": name, "uid": new_uid(), "creationTimestamp": since, "labels": labels},
        "spec": {"nodeName": node},
        "status": {"phase": "Running", "containerStatuses": [container]},
    }


def make_launch(name, spec):
    """The operator's own functions, from admission to a run that trains, on made-up pods and nodes."""
    folder, labels = V1 / "cluster" / name, LABELS.get(name, {})
    times = {"generation": 1, "creationTimestamp": CREATED.isoformat()}
    body = resource(name, spec, namespace="team", uid=new_uid(), labels=labels, **times)
    recipe = RecipeResource.of(body)
    launch = admit(recipe, None, PROFILE, BACKENDS)
    objects = render(launch, scheduling_for(launch, labels))
    made = objects[-1] | {"metadata": objects[-1]["metadata"] | times | {"uid": new_uid()}}
    workload = replace(Workload.of(made), is_suspended=False)  # as once Kueue has admitted it
    nodes = [
        Node(f"node-{at}", {"example.com/spine": "spine-0", "example.com/leaf": f"leaf-{at // 2}"})
        for at in range(launch.recipe.resources.nodes)
    ]
    bodies = [running_pod(launch, index, node.name) for index, node in enumerate(nodes)]
    pods = tuple(map(Pod.of, bodies))
    admission, report = Admission(launch, launch), report_of(launch)
    recipe = replace(recipe, status=decide(Observation(recipe, admission, CREATED)).status)
    seen = Observation(recipe, admission, CREATED + timedelta(minutes=10), workload, pods)
    seen = replace(seen, leader_report=report, achieved=assess(launch.recipe, launch.levels, nodes))
    write_json(folder / "recipe.json", body | {"status": decide(seen).status.to_json()})
    write_json(folder / "objects.json", objects)
    write_json(folder / "pods.json", bodies)
    write_json(folder / "report.json", report.to_json())
    if name == "llama":
        api, names = Recorder(), tuple(node.name for node in nodes)
        assignment = Assignment(launch.owner, launch.hash, names, pod_requests(pod_spec(launch)))
        asyncio.run(Register(api).write(assignment))
        write_json(folder / "assignment.json", api.body)
        roster = Roster().with_leader(launch.identity, pods[0].uid, "192.0.2.10").with_holders({1: new_uid()})
        roster.with_holders({pod.index: pod.uid for pod in pods}).store(folder)


def main():
    assert not V1.exists(), "stored fixtures are never made again"
    os.environ.update(replay.PINNED_ARITHMETIC, HF_HUB_OFFLINE="1")
    WORKSPACE.mkdir()
    for name, spec in IN_CLUSTER.items():
        make_launch(name, spec)
    write_json(V1 / "cluster/profile.json", PROFILE)
    write_inputs()
    make_runs()
    record_expectations()
    sums = "".join(f"{digest}  {name}\n" for name, digest in replay.digests(V1).items())
    (V1 / "SHA256SUMS").write_text(sums)
    shutil.rmtree(WORKSPACE)


if __name__ == "__main__":
    main()
