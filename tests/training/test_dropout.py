from tests.training.harness import run


def attention_masks(ctx, channel):
    """What one layer's attention gives for inputs that are the same on all ranks and at all steps."""
    import torch

    from kubetron_trainer.distributed import Communicator
    from kubetron_trainer.kernels.local import TorchKernels
    from kubetron_trainer.training.engine import Engine

    engine = Engine(ctx.recipe, TorchKernels(), Communicator(ctx, torch.device("cpu")).device)
    attention = engine.chunks[0].module.decoder.layers[0].self_attention.core_attention
    ones, drawn = torch.ones(16, 1, 2, 8), []
    for step in (1, 2):
        engine._seed_dropout(step)
        drawn.append((tuple(attention(ones, ones, ones, None).flatten().tolist()), torch.rand(1).item()))
    return drawn


def test_attention_masks_differ_everywhere_and_hidden_masks_agree_only_within_a_tensor_group(tmp_path):
    changes = {"model": {"attentionDropout": 0.5}, "parallelism": {"tensor": 2}}
    by_rank = run(tmp_path, changes, ranks=4, work=attention_masks).results
    assert len({attention for steps in by_rank for attention, _ in steps}) == 4 * 2
    hidden = [[draw for _, draw in steps] for steps in by_rank]
    assert (hidden[0], hidden[2]) == (hidden[1], hidden[3])
    assert len({*hidden[0], *hidden[2]}) == 2 * 2
