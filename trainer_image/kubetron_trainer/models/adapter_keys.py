"""What an adapter's matrices are called in a checkpoint. It imports no torch.

Beside the weight `X.weight`, of [out, in], lie `X.lora.a`, of [rank, in], and `X.lora.b`, of [out, rank].
They have its leading axis of layers, and its order of rows and of columns.
"""

DOWN, UP = ".lora.a", ".lora.b"


def is_adapter(key: str) -> bool:
    return key.endswith((DOWN, UP))


def adapted_weight(key: str) -> str:
    return key.removesuffix(DOWN).removesuffix(UP) + ".weight"
