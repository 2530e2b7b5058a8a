"""Training a small adapter over frozen weights."""

from typing import Literal

from pydantic import Field

from kubetron.recipe.model import Model
from kubetron.recipe.section import Count, Fraction, Json, Positive, Section

type Target = Literal[
    "linear_qkv",
    "linear_q_proj",
    "linear_q_down_proj",
    "linear_q_up_proj",
    "linear_kv_down_proj",
    "linear_kv_up_proj",
    "linear_proj",
    "linear_fc1",
    "linear_fc2",
]
SPLIT_BY_INPUT: tuple[Target, ...] = ("linear_proj", "linear_fc2")


class Peft(Section):
    method: Literal["lora", "none"] = "none"
    """`lora` freezes the weights of `initFrom`, and trains two thin matrices beside each target. `none`
    trains every weight. A preset's fine-tuning takes `lora`. It cannot be edited after launch."""
    rank: Count = 32
    """The inner width of the two matrices. It cannot be edited after launch."""
    alpha: Positive = 32.0
    """Their product is scaled by alpha / rank. It cannot be edited after launch."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    targets: list[Target] | None = Field(None, min_length=1)
    """The linear layers to adapt, by Megatron's names. Default: those of attention, and in a model without
    experts linear_fc1 and linear_fc2 too. They cannot be edited after launch."""

    @property
    def is_on(self) -> bool:
        return self.method != "none"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def fingerprint(self) -> Json:
        """All that a run's checkpoints depend on."""
        shape = {"rank": self.rank, "alpha": self.alpha, "targets": sorted(set(self.targets or ()))}
        return {"method": self.method} | (shape if self.is_on else {})


def adaptable(model: Model) -> dict[Target, tuple[int, int]]:
    """The layers that can take an adapter, each with the width of its input and of its output."""
    hidden, heads, mla = model.hidden_size, model.attention_heads, model.mla
    layers: dict[Target, tuple[int, int]] = {}
    if mla.kv_rank:
        queries, value = heads * (model.head_dim + mla.rope_head_dim), mla.value_head_dim or model.head_dim
        if mla.q_rank:
            layers |= {"linear_q_down_proj": (hidden, mla.q_rank), "linear_q_up_proj": (mla.q_rank, queries)}
        else:
            layers["linear_q_proj"] = hidden, queries
        layers["linear_kv_down_proj"] = hidden, mla.kv_rank + mla.rope_head_dim
        layers["linear_kv_up_proj"] = mla.kv_rank, heads * (model.head_dim + value)
        layers["linear_proj"] = heads * value, hidden
    else:
        layers["linear_qkv"] = hidden, (heads + 2 * model.kv_heads) * model.head_dim
        layers["linear_proj"] = heads * model.head_dim, hidden
    if not model.moe.experts:
        layers["linear_fc1"] = hidden, model.ffn_hidden_size * model.gates
        layers["linear_fc2"] = model.ffn_hidden_size, hidden
    return layers
