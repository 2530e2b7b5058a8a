"""Whether a run's micro-batches may be shorter than its sequenceLength."""

from kubetron.recipe.spec import Recipe


def option_for_one_length(recipe: Recipe) -> str | None:
    """The field of an option whose buffers or collectives need every micro-batch to have the same shape."""
    moe, sizes, communication = recipe.model.moe, recipe.parallelism, recipe.communication
    are_experts_split = moe.experts > 0 and sizes.expert * sizes.expert_tensor > 1
    options = {
        "communication.tensorOverlap": communication.tensor_overlap,
        "communication.deferEmbeddingGrad": communication.defer_embedding_grad,
        "model.moe.dispatcher": are_experts_split and moe.dispatcher != "alltoall",
        # An expert is then split over several replicas, and gloo gathers only equal shares.
        "parallelism.expertTensor": are_experts_split
        and sizes.tensor * sizes.context % sizes.expert_tensor > 0,
    }
    return next((field for field, is_on in options.items() if is_on), None)
