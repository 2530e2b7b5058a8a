"""The schema of `initFrom`, `peft` and `export`: what a run starts from, trains and leaves."""

from typing import Literal

from pydantic import Field

from kubetron.recipe.base import Count, CountOrZero, Fraction, Json, ObjectName, Positive, Section, Text

NO_NEMO = "Kubetron cannot read NeMo's .nemo archives, packed or extracted"
IN_PLACE_OF_NEMO = "give a Kubetron run's folder, or Hugging Face's files for a model that has them"

type Target = Literal[
    "linear_qkv",
    "linear_q_proj",
    "linear_q_down_proj",
    "linear_q_up_proj",
    "linear_kv_down_proj",
    "linear_kv_up_proj",
    "linear_proj",
    "linear_fc1",
    "linear_fc2",
]


class InitFrom(Section):
    """`initFrom`: where a run's first weights come from."""

    huggingface: Text | None = None
    """A hub id, or a folder with config.json and safetensors, which is only read. A folder begins with `/` or
    `.`; in a pod, a relative one is on the run's own volume."""
    revision: Text | None = None
    """The hub id's branch, tag or commit. Default: main. A run keeps the commit that it first found."""
    checkpoint: Text | None = None
    """In place of `huggingface`: the folder of another run, of one of its checkpoints or of its export, which
    is only read. Give a URL, `pvc/CLAIM:PATH`, or any path that a recipe's status shows. In a pod, another
    relative path is on the run's own volume."""
    recipe: ObjectName | None = None
    """In place of those: a recipe in the same namespace. This one waits for it to succeed, starts from its
    last checkpoint, and inherits its model, tokenizer and settings."""
    step: CountOrZero = 0
    """The step of its checkpoint; 0 takes the newest."""
    load: Literal["weights", "optimizer", "all"] = "weights"
    """`weights` starts at step 0 with a new optimizer. `optimizer` also takes Adam's state, while the step,
    the schedule and the data start afresh. `all` takes those too."""
    strict: bool = True
    """Whether another architecture or vocabulary is refused. Otherwise the weights whose names and shapes
    match are loaded, and a warning names the rest."""


class Peft(Section):
    """`peft`: a small adapter to train over frozen weights."""

    method: Literal["lora", "none"] = "none"
    """`lora` freezes the weights of `initFrom`, and trains two thin matrices beside each target. `none`
    trains every weight. A preset's fine-tuning takes `lora`. It cannot be edited after launch."""
    rank: Count = 32
    """The inner width of the two matrices. It cannot be edited after launch."""
    alpha: Positive = 32.0
    """Their product is scaled by alpha / rank. It cannot be edited after launch."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    targets: list[Target] | None = Field(None, min_length=1)
    """The linear layers to adapt, by Megatron's names. Default: those of attention, and in a model without
    experts linear_fc1 and linear_fc2 too. They cannot be edited after launch."""

    @property
    def is_on(self) -> bool:
        return self.method != "none"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def fingerprint(self) -> Json:
        """All that a run's checkpoints depend on."""
        shape = {"rank": self.rank, "alpha": self.alpha, "targets": sorted(set(self.targets or ()))}
        return {"method": self.method} | (shape if self.is_on else {})


class Export(Section):
    """`export`: the model that a finished run leaves for serving."""

    format: Literal["none", "huggingface"] = "none"
    """`huggingface` writes safetensors, config and tokenizer to `export/` in the run's folder."""
    lora: Literal["merged", "adapter"] = "merged"
    """`merged` is a whole model. `adapter` is the adapter alone, in PEFT's format."""
    source: Literal["last", "best"] = Field("last", alias="from")
    """The checkpoint to export. `best` has the lowest checkpoint.monitor, and needs checkpoint.keepBest."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The type of the weights. `auto` is the one that they were trained in."""
    shard_size_mib: Count = Field(2048, alias="shardSizeMiB")
    """The largest file, unless one tensor is larger. An exporting worker holds one file in memory."""
