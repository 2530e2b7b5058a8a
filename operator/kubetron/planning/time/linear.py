"""The parts that every block is made of: a norm, linear layers, tensor-parallel traffic and a residual."""

from kubetron.planning.time.device import Device
from kubetron.planning.time.work import Work


def norm(device: Device, elements: float) -> Work:
    return device.pointwise(elements, 2, 4, kernels=1.5)


def residual(device: Device, tokens: float) -> Work:
    """The sum, and that of its two gradients. Dropout keeps a mask, and has a backward pass."""
    drops = device.model.hidden_dropout > 0
    unfused = 2 * drops * (not device.tuning.get("bias_dropout_fusion", device.has_engine))
    elements = device.hidden * tokens / device.tokens
    return device.pointwise(elements, 3 + drops / 2 + unfused, 3 + 2.5 * drops, kernels=1 + drops)


def linear(device: Device, name: str, rows: float, inputs: float, outputs: float) -> Work:
    """The widths are this rank's. `name` is that of an adapter's target."""
    work = device.matrix(rows, inputs, outputs, fp8=device.is_fp8, is_trained=not device.is_frozen)
    if device.is_fp8:
        work += casts(device, rows, inputs, outputs)
    if device.model.has_biases:  # the bias's gradient
        work += device.pointwise(rows * outputs, 0, 1, kernels=0.5)
    peft = device.recipe.peft
    if peft.is_on and name in (peft.targets or ()):
        work += device.matrix(rows, inputs, peft.rank, fp8=False, is_trained=True)
        work += device.matrix(rows, peft.rank, outputs, fp8=False, is_trained=True)
        work += device.pointwise(rows * outputs, 3, 0)
        work += device.pointwise(rows * inputs, 2.5 * (peft.dropout > 0), 3 + 2.5 * (peft.dropout > 0))
    return work


def casts(device: Device, rows: float, inputs: float, outputs: float) -> Work:
    """To FP8, of the input and of the output's gradient. With SP, that comes before they are gathered."""
    shared = device.sizes.tensor if device.sizes.sequence else 1
    own = (width / shared if width == device.model.hidden_size else width for width in (inputs, outputs))
    forward, backward = (rows * width * device.cast_bytes for width in own)
    return device.moving(forward, backward, kernels=device.cast_bytes / 4)


def activation(device: Device, inner: float) -> Work:
    if device.model.activation != "swiglu":
        return device.pointwise(inner, 2, 3)
    if device.tuning.get("bias_activation_fusion", True):
        return device.pointwise(inner, 3, 5)
    return device.pointwise(inner, 5, 13, kernels=3)


def shared_by_tensor_ranks(device: Device, block: Work, tokens: float) -> Work:
    """Adds the collectives before and after a block."""
    sizes, volumes = device.sizes, device.volumes
    if sizes.tensor == 1:
        return block
    ahead, back = (size * tokens / device.tokens for size in volumes.block())
    forward = device.network.ring("tensor", ahead, calls=2)
    # A frozen layer gathers nothing for its weight's gradient, whose product would also hide the rest.
    regathers = sizes.sequence and not device.is_frozen
    backward = device.network.ring("tensor", back, calls=3) if regathers else forward
    if device.recipe.communication.tensor_overlap:
        share, cost = 1 / 2 if device.is_frozen else 1 / 3, device.constants.tensor_overlap_cost
        forward = device.overlapped(forward, block.products * share, cost)
        backward = device.overlapped(backward, block.products * (1 - share), cost)
    elif not device.is_frozen:
        waited_for = backward * (back - ahead) / back  # the gather of the output's gradient
        backward = waited_for + device.overlapped(backward - waited_for, block.products / 3)
    return block + Work(
        tensor=forward + backward, forward=forward, launches=2 + 2 * sizes.sequence + regathers
    )
