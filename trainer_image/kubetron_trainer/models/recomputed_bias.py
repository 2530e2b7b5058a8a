"""Lets a feed-forward block that has biases be recomputed."""

from collections.abc import Iterable

from megatron.core.transformer.transformer_layer import TransformerLayer


def copy_recomputed_biases(layers: Iterable[TransformerLayer]) -> None:
    """The block returns its bias. As a checkpoint's output, that parameter would become the result of the
    block that uses it, and the backward pass would never end.
    """
    for layer in layers:
        if layer.recompute_mlp:
            layer.mlp.register_forward_hook(lambda _, __, output: (output[0], output[1].clone()))
