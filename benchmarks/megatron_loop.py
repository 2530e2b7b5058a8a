"""Megatron-LM's own loop, on a recipe's model, initial weights, samples, optimizer and kernels."""

import sys
from dataclasses import dataclass
from itertools import count

from turns import Clock

from kubetron.parallelism.grid import microbatches
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.device import select_device

# The baseline at its fastest: it logs, checks and evaluates nothing.
UNBURDENED = """--log-interval 1000000 --no-check-for-nan-in-loss-and-grad --rerun-mode disabled
    --eval-iters 0 --eval-interval 1000000 --no-one-logger"""
# Only for its checks of the arguments. The layers and their fusions come from the recipe's kernels.
UNUSED = """--transformer-impl local --no-persist-layer-norm --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --no-rope-fusion --mock-data --tokenizer-type NullTokenizer"""


def arguments(recipe: Recipe) -> list[str]:
    model, training, adam = recipe.model, recipe.training, recipe.optimizer
    return f"""{UNBURDENED} {UNUSED}
        --num-layers {model.layers} --hidden-size {model.hidden_size} --vocab-size {model.vocab_size}
        --num-attention-heads {model.attention_heads} --seq-length {training.sequence_length}
        --max-position-embeddings {training.sequence_length} --train-iters {training.steps}
        --micro-batch-size {training.micro_batch_size} --global-batch-size {training.global_batch_size}
        --lr {adam.lr} --lr-decay-style constant --weight-decay {adam.weight_decay}
        --adam-beta1 {adam.beta1} --adam-beta2 {adam.beta2} --adam-eps {adam.epsilon}
        --clip-grad {adam.clip_grad} --calculate-per-token-loss
        {"--use-distributed-optimizer" * adam.distributed} {"--bf16" * (training.precision == "bf16")}
        --distributed-backend {"nccl" if recipe.resources.on_gpu else "gloo"}""".split()


@dataclass
class Dataset:
    samples: object
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> object:
        return self.samples[index]


def megatron_loop(ctx: WorkerContext, clock: Clock) -> None:
    device = select_device(ctx)  # before Megatron is imported

    import torch
    from megatron.core.enums import ModelType
    from megatron.training import pretrain
    from megatron.training.argument_utils import pretrain_cfg_container_from_args
    from megatron.training.arguments import parse_and_validate_args

    from kubetron_trainer.data_formats import mock_splits
    from kubetron_trainer.families.gpt import model as gpt
    from kubetron_trainer.families.registry import family_of
    from kubetron_trainer.kernels.select import choose_kernels
    from kubetron_trainer.models.build import bare_chunks
    from kubetron_trainer.models.config import transformer_config
    from kubetron_trainer.models.initialize import initialize
    from kubetron_trainer.models.sharding import weights

    kernels, recipe = choose_kernels(ctx.recipe, print)
    passes, passes_a_step, sums = count(), microbatches(recipe), []

    def model(*_: object, **__: object) -> torch.nn.Module:
        config = transformer_config(recipe, kernels)
        (chunk,) = bare_chunks(recipe, family_of(recipe).chunk, config, kernels)
        initialize(weights([chunk.to(device)]), recipe, config)
        return chunk

    def datasets(sizes: list[int], **_: object) -> tuple[Dataset, None, None]:
        return Dataset(mock_splits(recipe).train, sizes[0]), None, None

    def losses() -> dict[int, float]:
        totals, tokens = torch.stack(sums).double().view(-1, passes_a_step, 2).sum(1).T
        return dict(enumerate((totals / tokens).tolist(), start=1))

    def forward_step(batches, chunk):
        if next(passes) % passes_a_step == 0:
            clock.tick(losses)
        batch = {name: rows.to(device, non_blocking=True) for name, rows in next(batches).items()}
        output, sum_loss = gpt.gpt_forward_step(iter([batch]), chunk)

        def loss(per_token):
            total, tokens, report = sum_loss(per_token)
            sums.append(report)
            return total, tokens, {"lm loss": report}

        return output, loss

    _let_it_start(on_gpu=clock.on_gpu)
    datasets.is_distributed = True
    sys.argv[1:] = arguments(recipe)
    settings = pretrain_cfg_container_from_args(parse_and_validate_args())
    pretrain(settings, datasets, ModelType.encoder_or_decoder, forward_step, model)


def _let_it_start(*, on_gpu: bool) -> None:
    """None of this touches a step."""
    import multiprocessing
    from functools import partial

    import torch
    from megatron.training import initialize, training

    multiprocessing.set_start_method("fork", force=True)  # for its loader's workers, as under torchrun
    initialize._compile_dependencies = lambda: None  # it runs `make`, and the wheel has no Makefile
    if not on_gpu:
        torch.cuda.device_count = lambda: 1
        training.initialize_megatron = partial(training.initialize_megatron, allow_no_cuda=True)
