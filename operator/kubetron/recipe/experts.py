"""Mixture-of-experts layers."""

from typing import Literal

from kubetron.recipe.section import Count, CountOrZero, NonNegative, Positive, Section

# How the experts are computed, and not what they compute: a checkpoint does not depend on these.
SPEED_OPTIONS = {"dispatcher", "grouped_gemm", "permute_fusion", "shared_expert_overlap"}


class Moe(Section):
    experts: CountOrZero = 0
    """Routed experts in each MoE layer; 0 is a dense model."""
    top_k: Count = 2
    """Experts that each token goes to."""
    ffn_hidden_size: CountOrZero = 0
    """The inner width of an expert. 0 takes model.ffnHiddenSize."""
    shared_ffn_hidden_size: CountOrZero = 0
    """The inner width of the shared experts together, which see every token; 0 is none."""
    dense_layers: CountOrZero = 0
    """Layers at the start that have no experts."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    """How the router scores the experts. Sigmoid scores are normalized over the chosen ones."""
    pre_softmax: bool = False
    """Whether the softmax is over all experts, and not only the chosen ones."""
    groups: Count = 1
    """Groups of experts, of which the router first picks `groupTopK`; 1 is off."""
    group_top_k: Count = 1
    """Groups that a token's experts may come from."""
    top_k_scale: Positive = 1.0
    """A factor on the routed experts' weights."""
    router_in_fp32: bool = False
    """Whether the router computes in fp32."""
    expert_bias: bool = False
    """Whether a bias on each expert's score, nudged at every step, balances the load."""
    bias_update_rate: Positive = 1e-3
    """The size of that nudge."""
    balancing: Literal["auxLoss", "seqAuxLoss", "none"] = "auxLoss"
    """An auxiliary loss that balances the load over each micro-batch, or over each sequence."""
    aux_loss_scale: NonNegative = 0.01
    """Its weight."""
    z_loss_scale: NonNegative = 0.0
    """The weight of a loss that keeps the router's logits small; 0 is off."""
    capacity_factor: NonNegative = 0.0
    """An expert drops tokens beyond this multiple of an even share; 0 drops none."""
    pad_to_capacity: bool = False
    """Whether each expert's input is padded to that capacity, which makes its shapes static."""
    dispatcher: Literal["alltoall", "allgather", "flex"] = "alltoall"
    """How tokens reach their experts. `flex` needs DeepEP in the image."""
    grouped_gemm: bool = False
    """Whether a rank's experts run in one kernel. It needs Transformer Engine."""
    permute_fusion: bool = False
    """Whether tokens are sorted by a fused kernel. It needs Transformer Engine."""
    shared_expert_overlap: bool = False
    """Whether the shared experts compute while tokens are being dispatched."""

    @property
    def load(self) -> float:
        """The share of the chosen tokens that an expert computes, padding included."""
        return self.capacity_factor if self.pad_to_capacity else min(1, self.capacity_factor or 1)
