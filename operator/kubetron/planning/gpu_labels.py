"""The node labels that tell which GPU a node has: GPU Feature Discovery's, and each cloud's own.

A *product* is a GPU's name as Feature Discovery writes it. The clouds' labels are read as its aliases.
"""

from collections.abc import Collection, Mapping

from kubetron.recipe.base import Json

PRODUCT_LABEL = "nvidia.com/gpu.product"
GKE_LABEL = "cloud.google.com/gke-accelerator"
INSTANCE_LABEL = "node.kubernetes.io/instance-type"
AWS_LABELS = ("karpenter.k8s.aws/instance-gpu-name", "eks.amazonaws.com/instance-gpu-name")
AZURE_LABEL = "karpenter.azure.com/sku-gpu-name"
# An instance type comes before a GPU's bare name, which is the same for an A100 of 40 GB and one of 80.
CLOUD_LABELS = (GKE_LABEL, INSTANCE_LABEL, *AWS_LABELS, AZURE_LABEL)
SLICE_PRODUCT = "productName of its ResourceSlice"
"""The key under which a node's labels hold what its DRA driver says. No real label can have it."""
DISTRIBUTIONS = ("k3s", "rke2")
"""Instance types that say nothing of the machine: these write their own name on every node."""


def _aliases(gke: str = "", name: str = "", instances: str = "") -> dict[str, list[str]]:
    names = dict.fromkeys(AWS_LABELS, name.lower().split()) | {AZURE_LABEL: name.split()}
    return {GKE_LABEL: gke.split(), INSTANCE_LABEL: instances.split(), **names}


# The instance types are those of AWS, Azure, Google Cloud, Oracle and CoreWeave.
ALIASES = {
    "NVIDIA-A100-SXM4-80GB": _aliases(
        "nvidia-a100-80gb", "A100", "p4de.24xlarge Standard_ND96amsr_A100_v4 BM.GPU.A100-v2.8 gd-8xa100-i128"
    ),
    "NVIDIA-A100-SXM4-40GB": _aliases(
        "nvidia-tesla-a100", instances="p4d.24xlarge Standard_ND96asr_v4 BM.GPU4.8 BM.GPU.B4.8"
    ),
    "NVIDIA-A100-80GB-PCIe": _aliases(
        instances="Standard_NC24ads_A100_v4 Standard_NC48ads_A100_v4 Standard_NC96ads_A100_v4"
    ),
    "NVIDIA-H100-80GB-HBM3": _aliases(
        "nvidia-h100-80gb nvidia-h100-mega-80gb",
        "H100",
        "p5.48xlarge p5.4xlarge Standard_ND96isr_H100_v5 a3-highgpu-8g a3-megagpu-8g BM.GPU.H100.8"
        " gd-8xh100ib-i128",
    ),
    "NVIDIA-H100-NVL": _aliases(instances="Standard_NC40ads_H100_v5 Standard_NC80adis_H100_v5"),
    "NVIDIA-H200": _aliases(
        "nvidia-h200-141gb",
        "H200",
        "p5e.48xlarge p5en.48xlarge Standard_ND96isr_H200_v5 a3-ultragpu-8g BM.GPU.H200.8 gd-8xh200ib-i128",
    ),
    "NVIDIA-B200": _aliases("nvidia-b200", "B200", "p6-b200.48xlarge BM.GPU.B200.8 b200-8x"),
    "NVIDIA-GB200": _aliases(
        "nvidia-gb200",
        instances="p6e-gb200.36xlarge Standard_ND128isr_NDR_GB200_v6 BM.GPU.GB200.4 BM.GPU.GB200-v2.4"
        " BM.GPU.GB200-v3.4 gb200-4x",
    ),
    "NVIDIA-GB300": _aliases(
        "nvidia-gb300",
        instances="p6e-gb300.36xlarge Standard_ND128isr_GB300_v6 a4x-maxgpu-4g-metal BM.GPU.GB300.4 gb300-4x",
    ),
    # No recipe can name these, but their memory counts. An AWS family stands for all of its sizes.
    "Tesla-T4": _aliases("nvidia-tesla-t4", "T4", "g4dn"),
    "NVIDIA-A10G": _aliases(name="A10G", instances="g5"),
    "NVIDIA-L4": _aliases("nvidia-l4", "L4", "g6 gr6"),
    "NVIDIA-L40S": _aliases(name="L40S", instances="g6e"),
}
_PRODUCTS = {
    key: {value: product for product, aliases in ALIASES.items() for value in aliases[key]}
    for key in CLOUD_LABELS
}


def product_of(labels: Mapping[str, str]) -> str:
    """The product that a node's labels, or a nodeSelector, name; or "" if they name none that is known."""
    if product := labels.get(PRODUCT_LABEL) or labels.get(SLICE_PRODUCT):
        return product
    for key, products in _PRODUCTS.items():
        value = labels.get(key)
        if value and (product := products.get(value) or products.get(value.partition(".")[0])):
            return product
    return ""


def kind_of(labels: Mapping[str, str]) -> str:
    """What is equal for nodes with the same GPU: the product, or else a cloud's word for an unknown one.

    It is "" where no label tells anything.
    """
    words = (labels.get(key) for key in (GKE_LABEL, *AWS_LABELS, AZURE_LABEL, INSTANCE_LABEL))
    return product_of(labels) or next((word for word in words if word and word not in DISTRIBUTIONS), "")


def product_terms(products: Collection[str]) -> list[Json]:
    """Node selector terms, one of which holds for a node with one of those products, or with no label.

    A node with an instance type is never taken on trust. That also keeps Karpenter from buying any other
    type: it tries the terms in turn, and the absence of a label that it does not know fits every type.
    """
    terms = [[_one_of(PRODUCT_LABEL, products)]]
    for key in CLOUD_LABELS:
        values = [value for product in products if product in ALIASES for value in ALIASES[product][key]]
        values += DISTRIBUTIONS if key == INSTANCE_LABEL else ()
        if values:  # Feature Discovery has the last word: it also tells of GPUs that are split or shared
            terms.append([_absent(PRODUCT_LABEL), _one_of(key, values)])
    terms.append([_absent(key) for key in (PRODUCT_LABEL, *CLOUD_LABELS)])
    return [{"matchExpressions": expressions} for expressions in terms]


def _one_of(key: str, values: Collection[str]) -> Json:
    return {"key": key, "operator": "In", "values": list(values)}


def _absent(key: str) -> Json:
    return {"key": key, "operator": "DoesNotExist"}
