"""How the model and the batch are split over the devices, and how the parts talk."""

from pydantic import Field

from kubetron.recipe.section import Count, CountOrZero, Section


class Parallelism(Section):
    auto: bool = False
    """Whether the planner picks the fastest layout that fits: every size here, training.microBatchSize and
    training.recompute, where the recipe leaves them out. A launched run keeps its layout while it can."""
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
    expert: Count = 1
    """Ranks that the experts are spread over (EP). They are taken from the same devices as tensor, context
    and data parallelism, and do not multiply with them."""
    expert_tensor: Count = Field(default_factory=lambda sizes: sizes.get("tensor", 1))
    """Ranks that share each expert's matrices (ETP). Default: tensor."""
    fsdp: bool = False
    """Whether data-parallel ranks also share the weights and gradients, with Megatron FSDP. It cannot have a
    pipeline or fp16, and always overlaps its traffic."""


class Communication(Section):
    grad_reduce_in_fp32: bool = True
    """Whether gradients are accumulated and reduced in fp32."""
    overlap_grad_reduce: bool = False
    """Whether gradients are reduced during the backward pass."""
    overlap_param_gather: bool = False
    """Whether the distributed optimizer gathers weights during the forward pass."""
    align_param_gather: bool = False
    """Whether all pipeline ranks gather at the same time. It needs overlapParamGather and an interleaved
    pipeline."""
    tensor_overlap: bool = False
    """Whether tensor-parallel traffic overlaps the matrix products. It needs sequence parallelism and
    Transformer Engine."""
    defer_embedding_grad: bool = False
    """Whether the output layer's weight gradient waits for the pipeline's flush. It needs a pipeline,
    no overlapGradReduce, and Transformer Engine."""
    defer_limit: CountOrZero = 0
    """The most microbatches to defer it for; 0 is all."""
