"""The sizes of one micro-batch's tensors on one device, and the memory that operations keep of them."""

from dataclasses import dataclass, replace
from functools import cached_property

from kubetron.recipe.layers import LinearLayers, LinearShape, Sharding, linear_layers
from kubetron.recipe.schema.spec import Recipe

FP32 = 4  # bytes


@dataclass(frozen=True)
class ActivationMemory:
    """The bytes that consecutive modules need for one micro-batch.

    The first three fields are kept from the forward pass until the backward pass.
    """

    activations: float = 0
    experts: float = 0
    logits: float = 0
    scratch: float = 0
    """The most that it needs beyond those, while it is computed."""

    @property
    def kept(self) -> float:
        return self.activations + self.experts + self.logits

    def __add__(self, later: "ActivationMemory") -> "ActivationMemory":
        """These modules and then `later`, which the backward pass has freed by the time that it is here."""
        return ActivationMemory(
            self.activations + later.activations,
            self.experts + later.experts,
            self.logits + later.logits,
            max(self.scratch - later.kept, later.scratch),
        )

    def recomputed(self, inputs: float) -> "ActivationMemory":
        """Keeps only its inputs, and makes the rest again just before its backward pass."""
        return ActivationMemory(inputs, scratch=max(0, self.kept - inputs) + self.scratch)

    def without(self, activations: float) -> "ActivationMemory":
        """Gives up some activations, and makes them again."""
        return replace(self, activations=self.activations - activations, scratch=self.scratch + activations)


class Shapes:
    """The sizes of one micro-batch's tensors on one device.

    `split` and `whole` give elements. The other methods give the bytes that an operation keeps.
    """

    def __init__(self, recipe: Recipe, length: int = 0) -> None:
        """`length` is the tokens of one sample, if they are not those of the sequence."""
        training, sizes = recipe.training, recipe.parallelism
        self.recipe, self.model, self.sizes = recipe, recipe.model, sizes
        # MLA's down projections count as whole: where they are split, a rank has as many more tokens.
        self.sharding = Sharding(sizes.tensor, sizes.expert, sizes.expert_tensor)
        self.width = FP32 if training.precision == "fp32" else 2  # the bytes of one element
        self.is_fp8 = training.precision == "fp8"
        self.on_gpu = recipe.resources.on_gpu
        self.has_te = not recipe.has_torch_kernels
        self.tokens = training.micro_batch_size * (length or training.sequence_length) / sizes.context
        self.own_tokens = self.tokens / (sizes.tensor if sizes.sequence else 1)  # after SP
        self.hidden = self.whole(self.model.hidden_size)
        self.stream = self.hidden * self.width  # the bytes of the residual stream
        # Transformer Engine adds each weight's gradient straight into the gradient buffer.
        fuses = recipe.megatron.transformer.get("gradient_accumulation_fusion", not sizes.fsdp)
        self.fuses_weight_gradients = self.has_te and bool(fuses)

    @cached_property
    def linears(self) -> LinearLayers:
        return linear_layers(self.model)

    def split(self, columns: float) -> float:
        """The elements of a tensor whose columns the tensor ranks share."""
        return self.tokens * columns / self.sizes.tensor

    def whole(self, columns: float) -> float:
        """The elements of a tensor whose columns they do not share."""
        return self.own_tokens * columns

    def recomputes(self, module: str) -> bool:
        return module in (self.recipe.training.recompute.modules or ())

    def norm(self, elements: float) -> float:
        if self.on_gpu or self.model.norm == "layernorm":
            return elements * self.width
        # The CPU has no kernel for RMSNorm. Its steps keep the input and, for the weight, the result.
        return elements * FP32 * (1 if self.recipe.peft.is_on else 2)

    def dropout(self, elements: float, probability: float) -> float:
        return elements * (1 if self.on_gpu else self.width) if probability else 0

    def linear(self, elements: float, *layers: LinearShape, is_kept: bool = False) -> float:
        """The input of linear layers. `is_kept` says that something else keeps it anyway."""
        peft, shared = self.recipe.peft, 0 if is_kept else elements * self.width
        if not peft.is_on:
            return elements * max(1, len(layers)) if self.is_fp8 else shared
        adapters = sum(layer.name in (peft.targets or ()) for layer in layers)
        thin = adapters * self.tokens * peft.rank * self.width
        if peft.dropout:
            return thin + adapters * (elements * self.width + self.dropout(elements, peft.dropout))
        return thin + shared * bool(adapters)

    def weight_gradient(self, parameters: float) -> float:
        """One micro-batch's gradient of so many weights, until it is added to the gradient buffer."""
        return 0 if self.fuses_weight_gradients or self.recipe.peft.is_on else parameters * self.width
