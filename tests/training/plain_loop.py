"""What every reference run shares: the trainer's first weights, and a loop of plain torch to train them."""

import math


def initial_model(ctx):
    import torch

    from kubetron_trainer.distributed import Communicator
    from kubetron_trainer.kernels.local import TorchKernels
    from kubetron_trainer.training.engine import Engine

    device = Communicator(ctx, torch.device("cpu")).device
    (chunk,) = Engine(ctx.recipe, TorchKernels(), device).chunks
    return chunk.module


def initial_weights(ctx):
    return {name: value for name, value in initial_model(ctx).state_dict().items() if value is not None}


def cosine_share(done, schedule):
    if done < schedule.warmup_steps:
        return done / schedule.warmup_steps
    progress = min(1, (done - schedule.warmup_steps) / (schedule.decay_steps - schedule.warmup_steps))
    return schedule.min_lr_ratio + (1 - schedule.min_lr_ratio) * (1 + math.cos(math.pi * progress)) / 2


def train_plainly(recipe, weights, losses_of, stages=1):
    """`losses_of(samples)` gives the loss of those sample numbers, then any terms that are not logged.

    Each stage after the first starts the schedule and the data again, with the same Adam.
    """
    import torch

    settings, size, lines = recipe.optimizer, recipe.training.global_batch_size, []
    weights = [weight for weight in weights if weight.requires_grad]
    groups = [
        {"params": [weight for weight in weights if (weight.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((False, 0), (True, settings.weight_decay))
    ]
    adam = torch.optim.AdamW(groups, settings.lr, (settings.beta1, settings.beta2), settings.epsilon)
    steps = recipe.training.steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        adam, lambda done: cosine_share(done % steps, recipe.schedule)
    )
    for done in [*range(steps)] * stages:
        losses = losses_of(range(done * size, (done + 1) * size))
        adam.zero_grad()
        sum(losses).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, settings.clip_grad or math.inf)
        lines.append({"loss": losses[0].item(), "gradNorm": norm.item(), "lr": schedule.get_last_lr()[0]})
        adam.step()
        schedule.step()
    return lines
