"""What RETRO adds to a decoder: an encoder for retrieved text, and attention to it."""

from typing import Annotated

from pydantic import Field

from kubetron.recipe.section import Count, Section

MAX_ENCODER_LAYERS = 256

LayerIndex = Annotated[int, Field(ge=0, le=4095)]


class Retro(Section):
    chunk_size: Count = 64
    """Tokens in a chunk. A neighbor has twice as many: a chunk, and the one that followed it."""
    neighbors: Count = 2
    """Neighbors that each chunk reads."""
    encoder_layers: int = Field(4, ge=1, le=MAX_ENCODER_LAYERS)
    """Layers of the neighbors' encoder, which are as wide as the decoder's."""
    encoder_cross_attention: list[LayerIndex] = Field([3], max_length=MAX_ENCODER_LAYERS)
    """The encoder's layers, counted from 0, in which a neighbor attends to the chunk that retrieved it.
    Unless it is set, layers beyond the last become the last."""
    decoder_cross_attention: list[LayerIndex] = Field([3, 5], min_length=1, max_length=4096)
    """The decoder's layers, counted from 0, that attend to the neighbors. The encoder reads the states that
    enter the first of them. Unless it is set, layers beyond the last become the last."""
    rotary_dim: Count = 32
    """The most values of a head that rotary positions turn."""

    @property
    def neighbor_length(self) -> int:
        return 2 * self.chunk_size

    def retrieved_tokens(self, sequence_length: int) -> int:
        """What the encoder reads for one sequence."""
        return sequence_length // self.chunk_size * self.neighbors * self.neighbor_length
