"""The spec of a TrainingRecipe, and of the TrainingProfile that a platform team puts beneath it."""

from typing import Annotated, Literal

from pydantic import Field

from kubetron import __version__
from kubetron.recipe.base import CountOrZero, Json, ObjectName, Section, Text
from kubetron.recipe.pod_contract import CACHE_MOUNT
from kubetron.recipe.schema.data import Data, DataCache
from kubetron.recipe.schema.finetune import Export, InitFrom, Peft
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.runtime import (
    Device,
    EnvVar,
    HuggingFace,
    Level,
    ObjectStore,
    PlacerName,
    Recovery,
    Resources,
    Scheduling,
    Storage,
    Volume,
)
from kubetron.recipe.schema.stages import StageSettings
from kubetron.recipe.schema.training import (
    Checkpoint,
    Communication,
    Evaluation,
    Logging,
    Megatron,
    Optimizer,
    Parallelism,
    Schedule,
    Training,
)

GROUP = "kubetron.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
RECIPE_KIND = "TrainingRecipe"
PROFILE_KIND = "TrainingProfile"
DEFAULT_PROFILE = "default"


class Checks(Section):
    """`checks`: what admission does about a recipe that is predicted to fail."""

    memory: Literal["refuse", "warn"] = "refuse"
    """What becomes of a recipe that clearly cannot fit its GPU."""


class Platform(Section):
    """The fields that a profile may set as well as a recipe."""

    image: str = Field(f"kubetron-trainer:{__version__}", pattern=r"^\S+$")
    """The trainer's image. The chart sets it in the default profile."""
    env: list[EnvVar] = Field([])
    """Environment variables of the trainer, as a container's. They merge by name."""
    volumes: list[Volume] = Field([])
    """Claims to mount besides the run's own. They merge by mountPath."""
    storage: Storage = Storage()
    """Where checkpoints and logs go."""
    object_store: ObjectStore | None = None
    """Access to the buckets that the recipe's URLs name."""
    scheduling: Scheduling = Scheduling()
    """How the pods are made."""
    recovery: Recovery = Recovery()
    """What happens after a fault."""
    stages: StageSettings | None = None
    """The CPU pods that prepare the data and write the export. Editing it restarts no training."""
    pod_template: Json = Field({})
    """A strategic merge over Kubetron's pod, whose container is named `trainer`."""


class Recipe(Platform):
    """What to train, and how."""

    preset: Text | None = None
    """A ready-made recipe to start from; `kubetron presets` lists them. Without one, `model` gives the
    whole architecture."""
    task: Literal["pretrain", "finetune"] = "pretrain"
    """`finetune` takes the preset's fine-tuning settings, and starts from `initFrom`."""
    variant: Literal["default", "performance", "fp8"] = "default"
    """`performance` adds the preset's tuned settings in bf16, and `fp8` those in FP8. Either may also change
    its nodes and its batch."""
    profile: ObjectName = DEFAULT_PROFILE
    """The TrainingProfile that supplies this cluster's defaults."""
    suspend: bool = False
    """True saves a checkpoint and frees the pods; false goes on from there."""
    attempt: CountOrZero = 0
    """Raise it to retry a failed run."""
    after: ObjectName | None = None
    """A recipe in the same namespace that must succeed before this one starts. `initFrom.recipe` implies
    it."""
    huggingface: HuggingFace = HuggingFace()
    """Access to the Hugging Face hub."""
    resources: Resources = Resources()
    """The devices to train on."""
    model: Model
    """The architecture. It cannot be edited after launch."""
    init_from: InitFrom = InitFrom()
    """What to start from in place of random weights. Once the run has a checkpoint, it goes on from that."""
    peft: Peft = Peft()
    """An adapter to train in place of the weights."""
    parallelism: Parallelism = Parallelism()
    """How the work is split. Data parallelism takes the devices that are left."""
    training: Training
    """The length, batch and precision of training."""
    optimizer: Optimizer = Optimizer()
    """AdamW's settings."""
    schedule: Schedule = Schedule()
    """The learning rate over time."""
    communication: Communication = Communication()
    """How data-parallel ranks exchange gradients and weights."""
    evaluation: Evaluation = Evaluation()
    """When to measure the validation loss."""
    logging: Logging = Logging()
    """What to record, and how often."""
    data: Data = Data()
    """What to train on."""
    checkpoint: Checkpoint = Checkpoint()
    """When to save, and what to keep."""
    export: Export = Export()
    """What to write for serving once training ends."""
    checks: Checks = Checks()
    """How strict admission is."""
    active_deadline_seconds: CountOrZero = 0
    """How long the run may hold its devices. Then it saves and fails, until this is raised. 0 is no limit."""
    ttl_seconds_after_finished: CountOrZero | None = None
    """How long after it succeeds or fails the recipe is deleted, with its pods. The run's folder and its
    claim stay. Default: never."""
    megatron: Megatron = Megatron()
    """Any other setting, by Megatron's own name."""

    @property
    def cache_volume(self) -> Volume | None:
        """The claim of `data.cache`, unless that is the run's own, which is mounted already."""
        claim = self.data.cache.claim_name if self.data.cache else None
        if not claim or claim == self.storage.claim_name:
            return None
        return Volume.model_validate({"claimName": claim, "mountPath": CACHE_MOUNT})

    @property
    def mounted_volumes(self) -> list[Volume]:
        """All the claims that a pod mounts besides the run's own."""
        return [*self.volumes, *filter(None, [self.cache_volume])]

    @property
    def has_torch_kernels(self) -> bool:
        """Whether it is certain to run without Transformer Engine. `auto` on a GPU depends on the image."""
        return self.training.kernels == "torch" or not self.resources.on_gpu


class ProfileResources(Section):
    """The part of `resources` that a profile may set."""

    device: Device | None = None
    """As in a recipe."""
    devices_per_node: int | None = Field(None, ge=1, le=128)
    """The GPUs in one of this cluster's nodes. A preset's nodes are rescaled to keep its GPU count."""
    resource_name: Text | None = None
    """As in a recipe."""


class ProfileData(Section):
    """The part of `data` that a profile may set."""

    cache: DataCache | None = None
    """As in a recipe."""


class ProfileDefaults(Platform):
    """A profile's `defaults`."""

    resources: ProfileResources = ProfileResources()
    """What this cluster's nodes have."""
    data: ProfileData | None = None
    """Where this cluster's runs share their tokenized data."""


class Allowed(Section):
    """A profile's `allowed`."""

    priority_classes: list[Text] | None = None
    """The classes that `podTemplate.spec.priorityClassName`, or a queue's priority label, may name. `*`
    matches any text."""
    placers: list[PlacerName] | None = None
    """The placers that a recipe may have, by name or by `auto`."""
    images: list[Text] | None = None
    """The images of the trainer and of the containers in `podTemplate`. `*` matches any text, as in
    `registry.example.com/*`."""
    pod_template: list[Annotated[str, Field(pattern=r"^(metadata|spec)(\.[-A-Za-z0-9_/]+)*$")]] | None = None
    """The fields of `podTemplate` that a recipe may set, each with all that is in it, such as
    `spec.tolerations` or `spec.containers.resources`."""


class Provisioning(Section):
    """A profile's `provisioning`."""

    class_name: ObjectName = "best-effort-atomic-scale-up.autoscaling.x-k8s.io"
    """The provisioningClassName of each request. With `none`, no request is made."""
    parameters: dict[str, Annotated[str, Field(max_length=255)]] = Field({})
    """The parameters of each request, which depend on its class."""

    @property
    def is_off(self) -> bool:
        return self.class_name == "none"


class Profile(Section):
    """What a platform team sets once for all runs."""

    topology: list[Level] = Field([], max_length=8)
    """The levels of the network, widest first. The last, `node`, is implied."""
    provisioning: Provisioning | None = None
    """How a run that is short of nodes asks the cluster autoscaler for more, where the cluster has
    ProvisioningRequests. An edit also reaches the runs that wait."""
    defaults: ProfileDefaults = ProfileDefaults()
    """How to run, never what to train. They override a preset, and a recipe overrides them."""
    namespaces: list[Annotated[str, Field(pattern=r"^[-a-z0-9*]+$")]] | None = Field(None, min_length=1)
    """The namespaces that may use it, where `*` matches any text. They may then use only the profiles that
    name them. Default: all that no profile names."""
    allowed: Allowed | None = None
    """What a recipe may choose besides the `defaults`. A list that is left out limits nothing, except that
    a profile with no `namespaces` then has the list of the profile `default`."""
