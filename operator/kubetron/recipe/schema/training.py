"""The schema of the training loop, its optimizer, its parallelism and Megatron's own settings."""

from collections.abc import Iterator
from math import ceil
from typing import Any, Literal

from pydantic import Field

from kubetron.recipe import megatron
from kubetron.recipe.base import Count, CountOrZero, Fraction, Json, NonNegative, Positive, Section

type RecomputedModule = Literal[
    "core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts", "mla_up_proj"
]


class Fp8(Section):
    """`training.fp8`: the scaling and the formats of FP8."""

    scaling: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] = "tensorwise"
    """Megatron's FP8 recipe. `mxfp8` needs Blackwell. A run that began with `delayed` keeps it."""
    format: Literal["hybrid", "e4m3"] = "hybrid"
    """`hybrid` uses e4m3 forward and e5m2 for gradients."""


UNUSED_FP8 = Fp8(scaling="delayed")
"""What a recipe of another precision holds, since stored launches were hashed with it."""


class LossScale(Section):
    """`training.lossScale`: the dynamic loss scale of fp16."""

    initial: Positive = 2.0**32
    """The scale to start from."""
    growth_interval: Count = 1000
    """Steps without an overflow after which it doubles."""
    hysteresis: Count = 2
    """Overflows after which it halves."""
    minimum: Positive = 1.0
    """The lowest scale."""


class Recompute(Section):
    """`training.recompute`: which activations the backward pass computes again."""

    granularity: Literal["none", "selective", "full"] = "none"
    """What the backward pass computes again in place of keeping it."""
    modules: list[RecomputedModule] | None = Field(None, min_length=1)
    """With `selective`: the modules to recompute. Default: core_attn."""
    method: Literal["uniform", "block"] | None = None
    """With `full`: `uniform` recomputes all layers, in groups of `layers`; `block` only the first
    `layers` of each stage. Default: uniform."""
    layers: Count | None = None
    """With `full`: the layer count for `method`. Default: 1."""

    @property
    def repeats_experts(self) -> bool:
        """Whether tokens are sent to their experts again."""
        return self.granularity == "full" or "moe" in (self.modules or ())


class Training(Section):
    """`training`: the length, the batch, the precision and the kernels."""

    steps: CountOrZero = 0
    """Optimizer steps in all; 0 leaves it to `epochs` or `tokens`. Raising it reopens a finished run."""
    epochs: float = Field(0, ge=0, le=1_000_000)
    """In place of `steps`: passes over the training data, such as 3 or 0.5, rounded up to a whole step.
    Raising it reopens a finished run."""
    tokens: float | None = Field(None, ge=1, le=1e18)
    """In place of `steps`: the tokens to train on in all, such as 1.0e12, rounded up to a whole step. With
    `squad` or `chat`, those of prompts and answers, without padding. Raising it reopens a finished run."""
    global_batch_size: Count
    """Sequences in one step, over all devices."""
    micro_batch_size: Count = 1
    """Sequences in one forward pass on one device."""
    sequence_length: Count
    """Tokens in a sequence."""
    precision: Literal["bf16", "fp16", "fp8", "fp32"] = "bf16"
    """The type of weights and activations. The optimizer keeps fp32 copies. `fp8` is bf16 with matrix
    products in FP8, and needs Transformer Engine."""
    fp8: Fp8 = Fp8()
    """With precision `fp8`."""
    loss_scale: LossScale = LossScale()
    """With precision `fp16`: the dynamic scale that keeps small gradients from vanishing."""
    kernels: Literal["auto", "transformerEngine", "torch"] = "auto"
    """`auto` takes Transformer Engine on a GPU where it is installed, and plain torch otherwise."""
    recompute: Recompute = Recompute()
    """Trades computation for activation memory."""
    check_nan: bool = True
    """Whether a loss or gradient that is not finite fails the run. Otherwise an update from such gradients
    is skipped, with a warning. fp16 always skips. 20 skips in a row, at its lowest scale, fail the run."""
    gc_every_steps: CountOrZero = 0
    """Steps between garbage collections, which all ranks then make together; 0 leaves it to Python."""
    seed: Count = 1234
    """Decides the initial weights, the order of the data and dropout."""

    @property
    def length_field(self) -> str:
        """The name of the field that gives the run's length."""
        return "epochs" if self.epochs else "tokens" if self.tokens else "steps"

    @property
    def given_steps(self) -> int | None:
        """None where only the trainer can count them, from the data and from what the run has done."""
        return self.steps if self.length_field == "steps" else None

    @property
    def planned_steps(self) -> int:
        """Those of a run from its start, on full sequences. 0 with `epochs`."""
        return self.steps or ceil((self.tokens or 0) / (self.global_batch_size * self.sequence_length))


class Optimizer(Section):
    """`optimizer`: AdamW's settings, and how its state is kept."""

    lr: Positive = 3e-4
    """The peak learning rate of AdamW."""
    beta1: Fraction = 0.9
    """The decay of Adam's first moment."""
    beta2: Fraction = 0.95
    """The decay of Adam's second moment."""
    epsilon: Positive = 1e-8
    """Adam's epsilon."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. Norms and biases get none."""
    clip_grad: NonNegative = 1.0
    """The largest gradient norm; 0 is off."""
    distributed: bool = True
    """Whether data-parallel ranks share the optimizer's state."""
    precision_aware: bool = False
    """Whether gradients and Adam's moments are kept in bf16, to save memory. It needs the distributed
    optimizer and Transformer Engine, and turns communication.gradReduceInFp32 off unless that is set."""


class Schedule(Section):
    """`schedule`: the learning rate over time."""

    type: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the rate falls after the warm-up. `wsd` holds it, then falls linearly over `cooldownSteps`."""
    warmup_steps: CountOrZero = 0
    """Steps over which the rate rises from 0."""
    decay_steps: CountOrZero = 0
    """The step at which the rate reaches its minimum. 0 takes the run's steps less constantSteps; a run
    that is extended keeps the value that it had."""
    constant_steps: CountOrZero = 0
    """Steps at the minimum rate that end the run, when decaySteps is 0."""
    cooldown_steps: CountOrZero = 0
    """With `wsd`: the length of the fall. 0 takes a tenth of decaySteps."""
    min_lr_ratio: float = Field(0.1, ge=0, le=1)
    """The minimum rate, as a share of optimizer.lr."""


class Evaluation(Section):
    """`evaluation`: when the held-out splits are evaluated, and on how much."""

    every_steps: CountOrZero = 0
    """Steps between evaluations on the validation split, with one more at the last step; 0 is off."""
    batches: Count = 32
    """Global batches in one evaluation. With `squad` or `chat` data it ends sooner if the examples do."""
    test_batches: CountOrZero = 0
    """Global batches of the test split to evaluate once training has ended; 0 is off."""


class Logging(Section):
    """`logging`: how often metrics are written, and where."""

    every_steps: Count = 1
    """Steps between lines of metrics.jsonl. The last step is always logged."""
    tensorboard: bool = True
    """Whether the metrics also go to the run's tensorboard/ folder."""


SAVE_STALL_SHARE = 0.03  # the most of a run's time that saves by the clock may take


class Checkpoint(Section):
    """`checkpoint`: when to save, what to keep, and whether to resume."""

    every_steps: CountOrZero = 0
    """Steps between saves; 0 is off. The last step is always saved."""
    every_minutes: NonNegative = 15
    """Minutes from the end of a save to the next; 0 is off. They are stretched if saving would take more
    than 3% of the time."""
    keep_last: Count | Literal["all"] = 2
    """How many checkpoints to keep, or `all`."""
    keep_best: CountOrZero = 0
    """How many checkpoints with the lowest `monitor` to keep as well. An evaluation that ranks among them
    is saved."""
    monitor: Literal["validationLoss", "trainLoss"] = "validationLoss"
    """What makes a checkpoint one of the best."""
    async_: bool = Field(True, alias="async")
    """Whether training goes on while a checkpoint is written."""
    resume: Literal["auto", "never", "required"] = "auto"
    """What to do about an earlier run's checkpoints in the folder: `auto` goes on from the newest,
    `never` refuses to start if there is one, `required` refuses to start if there is none."""
    copy_to: str | None = Field(None, min_length=1, max_length=900)
    """A folder in an object store, as `s3://BUCKET/KEY`, `gs://` or `az://`, to which checkpoints and the
    export are copied in the background. A run whose own folder has no checkpoint goes on from that copy."""
    keep_copies: Count | Literal["all"] | None = None
    """How many checkpoints to keep in `copyTo`, beside the best and the newest healthy one. By default
    it is `all`."""

    def seconds_after(self, stall_seconds: float) -> float:
        """The interval of `everyMinutes` after a save that held training up for that long."""
        return max(self.every_minutes * 60, stall_seconds / SAVE_STALL_SHARE - stall_seconds)


class Parallelism(Section):
    """`parallelism`: how the model and the batch are split over the devices."""

    auto: bool = False
    """Whether the planner picks the fastest layout that fits: every size here, training.microBatchSize and
    training.recompute, where the recipe leaves them out. A launched run keeps its layout while it can."""
    tensor: Count = 1
    """Ranks that share each layer's matrices (TP)."""
    sequence: bool = False
    """Whether tensor-parallel ranks also split the norms and dropout by token (SP)."""
    pipeline: Count = 1
    """Ranks that the layers are spread over (PP)."""
    virtual_pipeline: Count = 1
    """Interleaved chunks of layers on each pipeline rank (VPP); 1 is off."""
    pipeline_layout: str = Field("auto", min_length=1, max_length=16_384)
    """`auto` balances the stages, counting the embedding and the loss as a layer each.
    Otherwise Megatron's layout string, such as `Et*7|t*8|t*8|t*7L`."""
    context: Count = 1
    """Ranks that share each sequence (CP)."""
    expert: Count = 1
    """Ranks that the experts are spread over (EP). They are taken from the same devices as tensor, context
    and data parallelism, and do not multiply with them."""
    expert_tensor: Count = Field(default_factory=lambda sizes: sizes.get("tensor", 1))
    """Ranks that share each expert's matrices (ETP). Default: tensor."""
    fsdp: bool = False
    """Whether data-parallel ranks also share the weights and gradients, with Megatron FSDP. It cannot have a
    pipeline or fp16, and always overlaps its traffic."""


class OverlapTuning(Section):
    """An entry of `communication.tensorOverlapTuning`: how the traffic beside one matrix product runs."""

    product: Literal["qkv_dgrad", "qkv_wgrad", "fc1_dgrad", "fc1_wgrad", "proj_fprop", "fc2_fprop"]
    """Transformer Engine's name for the product: its linear layer, and its pass."""
    multiprocessors: int = Field(ge=0, le=32, multiple_of=2)
    """How many run the collective, in pairs; Transformer Engine's default is 16.
    With `proj_fprop` and `fc2_fprop`, 0 sends the pieces round a ring by the GPU's copy engines instead."""

    @property
    def is_forward(self) -> bool:
        return self.product.endswith("fprop")


class Communication(Section):
    """`communication`: the precision of the ranks' collectives, and what they overlap."""

    grad_reduce_in_fp32: bool = True
    """Whether gradients are accumulated and reduced in fp32."""
    overlap_grad_reduce: bool = False
    """Whether gradients are reduced during the backward pass."""
    overlap_param_gather: bool = False
    """Whether the distributed optimizer gathers weights during the forward pass."""
    align_param_gather: bool = False
    """Whether all pipeline ranks gather at the same time. It needs overlapParamGather and an interleaved
    pipeline."""
    tensor_overlap: bool = False
    """Whether tensor-parallel traffic overlaps the matrix products. It needs sequence parallelism and
    Transformer Engine."""
    tensor_overlap_tuning: list[OverlapTuning] | None = Field(None, max_length=6)
    """With `tensorOverlap`: the products that do not keep Transformer Engine's settings for Userbuffers."""
    expert_overlap: bool | None = None
    """Whether one micro-batch's tokens travel to and from their experts while another is computed. It
    needs expert parallelism, and a pipeline must be interleaved. Default: false."""
    defer_embedding_grad: bool = False
    """Whether the output layer's weight gradient waits for the pipeline's flush. It needs a pipeline,
    no overlapGradReduce, and Transformer Engine."""
    defer_limit: CountOrZero = 0
    """The most microbatches to defer it for; 0 is all."""


class Megatron(Section):
    """`megatron`: Megatron's own settings, for whatever the schema has no field for."""

    transformer: Json = Field({})
    """Fields of TransformerConfig."""
    ddp: Json = Field({})
    """Fields of DistributedDataParallelConfig."""
    optimizer: Json = Field({})
    """Fields of OptimizerConfig."""
    dataset: Json = Field({})
    """Fields of the data set's configuration."""

    def architecture(self) -> Json:
        """The values that change what the weights mean, and so cannot be edited after launch."""
        names = megatron.policy_for("transformer").architecture if self.transformer else []
        return {name: value for name, value in self.transformer.items() if name in names}

    def entries(self) -> Iterator[tuple[str, str, Any]]:
        """The section, name and value of all but the data set's."""
        for section in megatron.SECTIONS:
            yield from ((section, name, value) for name, value in getattr(self, section).items())
