"""What a model computes, here and in transformers, and its export by the command."""

from kubetron.recipe import yaml_io
from kubetron.recipe.tool_requests import ExportRequest


def logits_in_transformers(*folders):
    """For fixed tokens. Loading must leave no weight out, and find none missing."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, BertForPreTraining

    found = []
    for folder in folders:
        is_bert = AutoConfig.from_pretrained(folder).model_type == "bert"
        kind = BertForPreTraining if is_bert else AutoModelForCausalLM
        model, info = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        strays = [name for name in info["unexpected_keys"] if not name.startswith("model.layers.2.")]
        assert (list(info["missing_keys"]), strays) == ([], [])
        with torch.no_grad():
            found.append(model(some_tokens(model.config.vocab_size))[0].numpy())
    return found


def some_tokens(vocab_size):
    import torch

    return torch.randint(vocab_size, (2, 24), generator=torch.Generator().manual_seed(0))


def logits_of_the_run(ctx, channel):
    """A worker's job: the logits for those tokens, from initFrom and the run's own checkpoint."""
    import torch

    from kubetron_trainer.checkpoints import init_from, load
    from kubetron_trainer.distributed import Communicator
    from kubetron_trainer.kernels.local import TorchKernels
    from kubetron_trainer.training.engine import Engine

    recipe, device = ctx.recipe, Communicator(ctx, torch.device("cpu")).device
    engine, own = Engine(recipe, TorchKernels(), device), ctx.run_dir.checkpoints.newest()
    if base := init_from.choose_base(ctx, channel, own):
        init_from.load_weights(base, recipe, engine.chunks, engine.optimizer, channel.warn)
    if own:
        load.load_checkpoint(own, engine.chunks, engine.optimizer)
    ours, tokens = engine.chunks[0].module.eval(), some_tokens(recipe.model.vocab_size)
    with torch.no_grad():
        if recipe.model.family == "bert":
            logits, _ = ours(tokens, torch.ones_like(tokens).bool(), torch.zeros_like(tokens), None)
        else:
            logits = ours(tokens, None, None)
    return logits[..., : recipe.model.vocab_size].numpy()


def keep_recipe(folder, recipe):
    """As the launcher does."""
    (folder / "recipe.yaml").write_text(yaml_io.dump_all([{"spec": recipe.to_json()}]))


def export_command(run, output, **options):
    """What `kubetron export` does once it has started the trainer. Call it inside a worker."""
    from kubetron_trainer.export.command import export

    fields = {"settings": {}, "step": 0, "base": None, "tokenizer": None, "overwrite": False} | options
    warnings = []
    job = export(ExportRequest(run=str(run), output=str(output), **fields), warnings.append)
    return job.checkpoint.step, warnings
