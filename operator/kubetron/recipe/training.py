"""The training loop: batches, the optimizer and its schedule, evaluation, logs and checkpoints."""

from typing import Literal

from pydantic import Field

from kubetron.recipe.section import Count, CountOrZero, Fraction, NonNegative, Positive, Section


class Recompute(Section):
    granularity: Literal["none", "selective", "full"] = "none"
    """What the backward pass computes again in place of keeping it."""
    modules: list[Literal["core_attn", "layernorm", "mlp"]] | None = Field(None, min_length=1)
    """With `selective`: the modules to recompute. Default: core_attn."""
    method: Literal["uniform", "block"] | None = None
    """With `full`: `uniform` recomputes all layers, in groups of `layers`; `block` only the first
    `layers` of each stage. Default: uniform."""
    layers: Count | None = None
    """With `full`: the layer count for `method`. Default: 1."""


class Training(Section):
    steps: Count
    """Optimizer steps in all. Raising it reopens a finished run."""
    global_batch_size: Count
    """Sequences in one step, over all devices."""
    micro_batch_size: Count = 1
    """Sequences in one forward pass on one device."""
    sequence_length: Count
    """Tokens in a sequence."""
    precision: Literal["bf16", "fp32"] = "bf16"
    """The type of weights and activations. The optimizer keeps fp32 copies."""
    kernels: Literal["auto", "transformerEngine", "torch"] = "auto"
    """`auto` takes Transformer Engine on a GPU where it is installed, and plain torch otherwise."""
    recompute: Recompute = Recompute()
    """Trades computation for activation memory."""
    seed: Count = 1234
    """Decides the initial weights, the order of the data and dropout."""


class Optimizer(Section):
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


class Schedule(Section):
    type: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the rate falls after the warm-up. `wsd` holds it, then falls linearly over `cooldownSteps`."""
    warmup_steps: CountOrZero = 0
    """Steps over which the rate rises from 0."""
    decay_steps: CountOrZero = 0
    """The step at which the rate reaches its minimum. 0 takes training.steps less constantSteps; a run
    that is extended keeps the value that it had."""
    constant_steps: CountOrZero = 0
    """Steps at the minimum rate that end the run, when decaySteps is 0."""
    cooldown_steps: CountOrZero = 0
    """With `wsd`: the length of the fall. 0 takes a tenth of decaySteps."""
    min_lr_ratio: float = Field(0.1, ge=0, le=1)
    """The minimum rate, as a share of optimizer.lr."""


class Evaluation(Section):
    every_steps: CountOrZero = 0
    """Steps between evaluations on the validation split, with one more at the last step; 0 is off."""
    batches: Count = 32
    """Global batches in one evaluation."""


class Logging(Section):
    every_steps: Count = 1
    """Steps between lines of metrics.jsonl. The last step is always logged."""
    tensorboard: bool = True
    """Whether the metrics also go to the run's tensorboard/ folder."""


class Checkpoint(Section):
    every_steps: CountOrZero = 0
    """Steps between saves; 0 is off. The last step is always saved."""
    every_minutes: NonNegative = 15
    """The most minutes between saves; 0 is off."""
    keep_last: Count | Literal["all"] = 2
    """How many checkpoints to keep, or `all`."""
    async_: bool = Field(True, alias="async")
    """Whether training goes on while a checkpoint is written."""
    resume: Literal["auto", "never", "required"] = "auto"
    """What to do about an earlier run's checkpoints in the folder: `auto` goes on from the newest,
    `never` refuses to start if there is one, `required` refuses to start if there is none."""
