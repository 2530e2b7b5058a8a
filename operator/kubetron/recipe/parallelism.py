"""How the model and the batch are split over the devices, and how the parts talk."""

from pydantic import Field

from kubetron.recipe.section import Count, Section


class Parallelism(Section):
    tensor: Count = 1
    """Ranks that share each layer's matrices (TP)."""
    sequence: bool = False
    """Whether tensor-parallel ranks also split the norms and dropout by token (SP)."""
    pipeline: Count = 1
    """Ranks that the layers are spread over (PP)."""
    virtual_pipeline: Count = 1
    """Interleaved chunks of layers on each pipeline rank (VPP); 1 is off."""
    pipeline_layout: str = Field("auto", min_length=1, max_length=16_384)
    """`auto` balances the stages, counting the embedding and the loss as a layer each.
    Otherwise Megatron's layout string, such as `Et*7|t*8|t*8|t*7L`."""
    context: Count = 1
    """Ranks that share each sequence (CP)."""


class Communication(Section):
    grad_reduce_in_fp32: bool = True
    """Whether gradients are accumulated and reduced in fp32."""
    overlap_grad_reduce: bool = False
    """Whether gradients are reduced during the backward pass."""
    overlap_param_gather: bool = False
    """Whether the distributed optimizer gathers weights during the forward pass."""
