"""One side of an exchange of checkpoints: a shrunken preset on one rank, with its tensors on the CPU."""

from contextlib import contextmanager
from unittest.mock import Mock

import torch

from kubetron.recipe.launch import Launch
from kubetron.recipe.merge import merge
from kubetron_trainer.checkpoints.compatibility import with_base_digest
from kubetron_trainer.checkpoints.load import load_checkpoint
from kubetron_trainer.checkpoints.save import CheckpointSaver
from kubetron_trainer.contract import LauncherChannel, WorkerContext
from kubetron_trainer.distributed import Communicator
from kubetron_trainer.kernels.select import choose_kernels
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState
from kubetron_trainer.training.engine import Engine
from tests.support.recipes import recipe_of
from tests.te.ranks import rank_of

STEP = 7
SHRUNKEN = {
    "resources": {"nodes": 1, "devicesPerNode": 1},
    "parallelism": {"tensor": 1, "sequence": False, "pipeline": 1, "context": 1, "expert": 1},
    "model": {"layers": 2, "hiddenSize": 64, "ffnHiddenSize": 96, "attentionHeads": 8, "vocabSize": 300},
}
EXPERTS = {"experts": 4, "topK": 2, "ffnHiddenSize": 32}
MODELS = {
    "llama": {"preset": "llama3_8b", "model": {"kvHeads": 2}},
    "qwen3-moe": {"preset": "qwen3_30b_a3b", "model": {"moe": EXPERTS}},
    "deepseek-v3": {
        "preset": "deepseek_v3",
        "model": {
            "mla": {"qRank": 32, "kvRank": 32},
            "moe": EXPERTS | {"sharedFfnHiddenSize": 32, "denseLayers": 1, "groups": 2, "groupTopK": 1},
        },
    },
    "retro": {"preset": "retro", "training": {"precision": "bf16"}},
    "megatron-bert": {"preset": "bert_110m"},
    "huggingface-bert": {"preset": "bert_110m", "model": {"bert": {"style": "huggingface"}}},
}
LORA = {"task": "finetune", "optimizer": {"distributed": True}}
MODELS |= {f"{name}-lora": MODELS[name] | LORA for name in ("llama", "qwen3-moe", "deepseek-v3")}
# Under Transformer Engine, DeepSeek-V3 keeps its precision-aware optimizer.
KERNELS = {
    "transformerEngine": {"training": {"kernels": "transformerEngine"}},
    "torch": {"training": {"kernels": "torch"}, "optimizer": {"precisionAware": False}},
}


def save(model, kernels, folder):
    """Saves random values, and returns them."""
    folder.mkdir(parents=True)
    with _engine(model, kernels) as (recipe, engine):
        _randomize(engine)
        ctx = WorkerContext(
            Launch.as_given(recipe), recipe, RunDir(folder), RunDir(folder).fence.claim_first(), 0, 0, 1
        )
        comm = Mock(Communicator, rank=0, is_rank_0=True, device="cpu", gather_on_rank_0=lambda mine: [mine])
        comm.sum_with.return_value = None, [0]
        saver = CheckpointSaver(ctx, Mock(LauncherChannel), comm, engine.chunks, engine.optimizer)
        saver.begin(TrainState(step=STEP))
        saver.wait_and_commit()
        return _values(engine)


def load(model, kernels, folder):
    """The values that a new model has after it resumes, and the steps that its Adam has counted."""
    with _engine(model, kernels) as (_, engine):
        load_checkpoint(RunDir(folder).checkpoints.newest(), engine.chunks, engine.optimizer)
        return _values(engine), _steps(engine, kernels)


def base_digest(model, kernels):
    """Of the first weights, which follow from their keys and shapes."""
    with _engine(model, kernels) as (recipe, engine):
        return with_base_digest(TrainState(), recipe, engine.chunks, None, None).base_digest


@contextmanager
def _engine(model, kernels):
    chosen, recipe = choose_kernels(recipe_of(merge(merge(MODELS[model], SHRUNKEN), KERNELS[kernels])), print)
    assert chosen.name == kernels
    with rank_of(recipe):
        yield recipe, Engine(recipe, chosen, torch.device("cpu"))


@torch.no_grad()
def _randomize(engine):
    for _, bias in _router_biases(engine):
        bias.normal_()
    for _, parameter, part in _parameters(engine):
        exact, *moments = torch.rand(3, parameter.numel())
        first, second = (
            moment.bfloat16().float() for moment in moments
        )  # as a precision-aware Adam has them
        parameter.copy_(exact.view_as(parameter))
        part._set_main_param_and_optimizer_states(
            parameter, {"param": exact, "exp_avg": first, "exp_avg_sq": second, "step": None}
        )


def _values(engine):
    """By the modules' own names and Megatron's accessors, so that nothing rests on a checkpoint's keys."""
    values = {name: bias.clone() for name, bias in _router_biases(engine)}
    for name, parameter, part in _parameters(engine):
        state = part._get_main_param_and_optimizer_states(parameter)
        values[name] = parameter.detach().clone()
        values |= {
            f"{name}/{kind}": state[kind].detach().clone() for kind in ("param", "exp_avg", "exp_avg_sq")
        }
    return values


def _parameters(engine):
    for name, parameter in engine.chunks[0].named_parameters():
        if not parameter.requires_grad:
            continue
        (part,) = (
            p for p in engine.optimizer.chained_optimizers if parameter in p.model_param_group_index_map
        )
        yield name, parameter, part


def _router_biases(engine):
    routers = [(name, router) for name, router in engine.chunks[0].named_modules() if name.endswith("router")]
    return [
        (f"{name}.expert_bias", router.expert_bias)
        for name, router in routers
        if router.enable_expert_bias and not router.frozen_expert_bias
    ]


def _steps(engine, kernels):
    adams = [part.optimizer for part in engine.optimizer.chained_optimizers]
    if kernels == "torch":
        return {int(state["step"]) for adam in adams for state in adam.state.values()}
    return {group["step"] for adam in adams for group in adam.param_groups}
