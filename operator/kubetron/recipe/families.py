"""The traits of each `model.family`: how it is built, what it learns from, and what may be done with it.

Outside the schema and the rules, code that treats families differently reads `model.traits`. The table needs
no torch, so the rules, the planner, the command and the trainer share it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class FamilyTraits:
    """What a family of models is and allows."""

    name: str
    model_defaults: Mapping[str, str | bool]
    """The fields of `model` whose defaults differ from the schema's."""

    is_causal: bool
    """Whether a token attends only to those before it, as in a decoder."""
    has_biases: bool
    """Whether its linear layers have biases."""
    has_learned_positions: bool
    """Whether it has a table of `model.bert.maxPositions` positions, in place of rotary ones."""
    has_padding_mask: bool
    """Whether every layer's attention takes a mask of the padding, so that each stage needs the batch."""
    has_retrieval: bool
    """Whether it encodes the neighbors of each chunk, and attends to them."""
    is_masked_lm: bool
    """Whether it predicts masked words, and not the next token. Its samples are then sentences between [CLS]
    and [SEP], and a dense layer, a GELU and a norm come before its output layer, which has a bias."""

    pretraining_formats: tuple[str, ...]
    """The values of `data.format` that it pretrains on, besides `mock`."""
    dataset_options: Mapping[str, float]
    """The names in `megatron.dataset` that its data honors, with their defaults."""
    tokenizer_type: Literal["huggingface", "wordpiece"]
    """How the tokenizer that comes with Hugging Face's weights is read."""

    supports_sft: bool
    """Whether it trains on prompts and their answers."""
    supports_lora: bool
    supports_huggingface: bool
    """Whether transformers has such a model, to start from and to export to."""
    published_weight_bytes: int
    """The size of one parameter in the files that are usual on the hub."""


_GPT2_STYLE: Mapping[str, str | bool] = {"norm": "layernorm", "activation": "gelu", "tiedEmbeddings": True}

_GPT = FamilyTraits(
    name="gpt",
    model_defaults={},
    is_causal=True,
    has_biases=False,
    has_learned_positions=False,
    has_padding_mask=False,
    has_retrieval=False,
    is_masked_lm=False,
    pretraining_formats=("text", "indexed"),
    dataset_options={"eod_mask_loss": False},
    tokenizer_type="huggingface",
    supports_sft=True,
    supports_lora=True,
    supports_huggingface=True,
    published_weight_bytes=2,
)
_BERT = FamilyTraits(
    name="bert",
    model_defaults=_GPT2_STYLE,
    is_causal=False,
    has_biases=True,
    has_learned_positions=True,
    has_padding_mask=True,
    has_retrieval=False,
    is_masked_lm=True,
    pretraining_formats=("text", "indexed"),
    dataset_options={"masking_probability": 0.15, "short_sequence_probability": 0.1},
    tokenizer_type="wordpiece",
    supports_sft=False,
    supports_lora=False,
    supports_huggingface=True,
    published_weight_bytes=4,
)
_RETRO = FamilyTraits(
    name="retro",
    model_defaults=_GPT2_STYLE,
    is_causal=True,
    has_biases=True,
    has_learned_positions=False,
    has_padding_mask=False,
    has_retrieval=True,
    is_masked_lm=False,
    pretraining_formats=("retro",),
    dataset_options={},
    tokenizer_type="huggingface",
    supports_sft=False,
    supports_lora=False,
    supports_huggingface=False,
    published_weight_bytes=2,
)

FAMILY_TRAITS = {traits.name: traits for traits in (_GPT, _BERT, _RETRO)}
