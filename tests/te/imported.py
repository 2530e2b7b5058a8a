"""One side of a comparison of imports."""

import torch
from safetensors.torch import save_file

from kubetron.huggingface.architectures.registry import architecture_for
from kubetron_trainer.checkpoints.init_from import load_weights
from kubetron_trainer.huggingface.pretrained import Pretrained
from tests.te.exchange import _engine


def publish(model, folder):
    """Every value is above 2, which no initial one is."""
    with _engine(model, "torch") as (recipe, _):
        tensors = architecture_for(recipe.model).tensors(recipe.model).values()
    values = {name: 2.5 + torch.rand(tensor.shape_of(name)) for tensor in tensors for name in tensor.parts}
    save_file(values, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")


def load(model, kernels, folder):
    """By the modules' own names, so that nothing rests on a checkpoint's keys."""
    with _engine(model, kernels) as (recipe, engine):
        load_weights(Pretrained(folder), recipe, engine.chunks, engine.optimizer, print)
        (chunk,) = engine.chunks
        biases = [(name, buffer) for name, buffer in chunk.named_buffers() if name.endswith("expert_bias")]
        return {name: values.detach().clone() for name, values in [*chunk.named_parameters(), *biases]}
