"""The GPU models that a recipe can name."""

from dataclasses import dataclass

PRODUCT_LABEL = "nvidia.com/gpu.product"


@dataclass(frozen=True)
class Gpu:
    products: tuple[str, ...]
    """Its values of PRODUCT_LABEL."""
    is_blackwell: bool = False


GPUS = {
    "A100": Gpu(
        ("NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-80GB-PCIe", "NVIDIA-A100-PCIE-40GB")
    ),
    "H100": Gpu(("NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL")),
    "H200": Gpu(("NVIDIA-H200", "NVIDIA-H200-NVL")),
    "B200": Gpu(("NVIDIA-B200",), is_blackwell=True),
    "GB200": Gpu(("NVIDIA-GB200",), is_blackwell=True),
    "GB300": Gpu(("NVIDIA-GB300",), is_blackwell=True),
}
