"""The published runs that say how long a step took, as recipes with the switches that their scripts set."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path

from published import InexpressibleError, Row, recipe_of, rows, spec_of

from kubetron.planning.time import model_flops
from kubetron.recipe.base import Json
from kubetron.recipe.merge import merge
from kubetron.recipe.schema.spec import Recipe

MEGATRON = ("megatron-lm", "megatron-bridge", "nemo")
# NVIDIA's performance recipes overlap all traffic that they can, and reduce gradients in 16 bits.
TUNED = {
    "bridge",
    "bridge-memory-study",
    "dgxc",
    "megatron-llama-example",
    "megatron-weak-scaling",
    "moe-zoo",
}
TUNED |= {"nemo", "nemo-long-seq"}
# The sources of dense runs whose TFLOP/s follow a known count, with the share of attention that it takes in.
COUNTED_ATTENTION = {
    "bridge-memory-study": 0.5,
    "megatron-weak-scaling": 1,
    "narayanan2021": 1,
    "nemo-long-seq": 1,
}
BEFORE_FUSED_ATTENTION = ("korthikanti2022", "narayanan2021")
PER_TENSOR = ("delayed", "tensorwise")
DROPOUT = {"model": {"hiddenDropout": 0.1, "attentionDropout": 0.1}}
# Rows of one architecture are left out of a fit together, whatever its name or depth.
ALIASES = {
    r"llama31?(\d+b).*": r"llama3\1",
    r"nemotron4?(\d+b)": r"nemotron\1",
    r"(deepseekv\d).*": r"\1",
    r"(qwen3\d+b).*": r"\1",
}


@dataclass(frozen=True)
class Run:
    row: Row
    recipe: Recipe
    seconds: float

    @property
    def gpu(self) -> str:
        return self.recipe.resources.device

    @property
    def is_dense(self) -> bool:
        return not self.recipe.model.moe.experts

    @property
    def model(self) -> str:
        name = re.sub("[^a-z0-9]", "", self.row["model"].lower())
        return reduce(lambda name, alias: re.sub(*alias, name), ALIASES.items(), name)


def timed_runs() -> tuple[list[Run], dict[str, list[str]]]:
    """With the ids of the other rows, by the reason that leaves them out."""
    runs, left_out = [], defaultdict(list)
    for row in rows():
        try:
            seconds = _seconds(row)
            runs.append(Run(row, recipe_as_run(row), seconds))
        except InexpressibleError as reason:
            left_out[str(reason)].append(row["id"])
    return runs, left_out


def runs_from_tflops() -> Iterator[Run]:
    """Dense runs that give TFLOP/s alone. Their time rests on how the source counted, so no fit has them."""
    for row in rows():
        lacks_split = "VP not published" in row["notes"] and row["pp"] != "1"
        if row["group"] not in COUNTED_ATTENTION or row["outcome"] != "ran" or row["check"] or lacks_split:
            continue
        recipe = recipe_as_run(row)
        model, training = recipe.model, recipe.training
        tokens = training.global_batch_size * training.sequence_length
        attention = 12 * tokens * model.layers * model.hidden_size * training.sequence_length
        flops = model_flops(recipe) + (COUNTED_ATTENTION[row["group"]] - 0.5) * attention
        if "include the recomputed forward pass" in row["notes"]:
            flops += (flops - 6 * tokens * model.hidden_size * model.vocab_size) / 3
        yield Run(row, recipe, flops / (float(row["tflops_gpu"]) * 1e12 * recipe.resources.devices))


def recipe_as_run(row: Row) -> Recipe:
    """The admitted recipe, and over it what Megatron had on and no recipe may ask for."""
    recipe = admitted_recipe(row)
    return Recipe.model_validate(merge(recipe.to_json(), {"megatron": _refused_settings(row, recipe)}))


def admitted_recipe(row: Row) -> Recipe:
    """As much of the run as the rules admit."""
    spec = spec_of(row)
    recipe = recipe_of(spec)
    return recipe_of(reduce(merge, [spec, _split(recipe), *_switches(row, recipe), *_experts(row, recipe)]))


@cache
def settings() -> dict[str, Row]:
    """By a row's id, the switches in Megatron-Bridge's recipe for that model, GPU and release."""
    with Path(__file__).with_name("published_settings.csv").open(encoding="utf-8", newline="") as file:
        return {name: line for line in csv.DictReader(file) for name in line["ids"].split()}


def _seconds(row: Row) -> float:
    if row["framework"] not in MEGATRON:
        raise InexpressibleError("it was not trained with Megatron")
    if row["outcome"] != "ran":
        raise InexpressibleError("it ran out of memory")
    if row["step_s"]:
        return float(row["step_s"])
    if not row["tokens_s_gpu"]:
        raise InexpressibleError("it gives neither tokens/s nor a step time")
    return int(row["gbs"]) * int(row["seq_len"]) / int(row["gpus"]) / float(row["tokens_s_gpu"])


def _split(recipe: Recipe) -> Json:
    """Megatron shares the layers evenly where it can, with the embedding and the loss on top."""
    count = recipe.parallelism.pipeline * recipe.parallelism.virtual_pipeline
    each, spare = divmod(recipe.model.layers, count)
    if spare or count == 1 or recipe.model.mtp.layers:
        return {}
    return {"parallelism": {"pipelineLayout": "E" + "|".join([f"t*{each}"] * count) + "L"}}


def _experts(row: Row, recipe: Recipe) -> list[Json]:
    """The switches of a run with experts, from its recipe or else from the row's notes."""
    if not recipe.model.moe.experts:
        return []
    stated = defaultdict(str, settings().get(row["id"], {}))
    is_flex = stated["dispatcher"] in ("deepep", "hybridep") or "dispatcher DeepEP" in row["notes"]
    overlaps = bool(stated["expert_overlap"]) or "EP all-to-all overlap" in row["notes"]
    has_shared_overlap = bool(stated["ids"] and recipe.model.moe.shared_expert_overlap)
    moe = {
        "groupedGemm": True,
        "permuteFusion": True,
        "dispatcher": "flex" if is_flex else "alltoall",
        "sharedExpertOverlap": has_shared_overlap and not (is_flex or overlaps),
    }
    switches: list[Json] = [{"model": {"moe": moe}, "communication": {"expertOverlap": overlaps}}]
    if stated["mtp"]:
        layout = stated["split"] or "auto"
        switches.append({"model": {"mtp": {"layers": 1}}, "parallelism": {"pipelineLayout": layout}})
    if stated["recompute"]:
        recompute = {"granularity": "selective", "modules": stated["recompute"].split()}
        switches.append({"training": {"recompute": recompute}})
    if stated["fp8_attention"]:
        switches.append({"megatron": {"transformer": {"fp8_dot_product_attention": True}}})
    return switches


def _refused_settings(row: Row, recipe: Recipe) -> Json:
    stated = defaultdict(str, settings().get(row["id"], {}))
    transformer: Json = {"use_transformer_engine_op_fuser": bool(stated["fused_experts"])}
    if stated["cuda_graphs"] == "full_iteration":
        transformer["cuda_graph_impl"] = "full_iteration"
    else:
        transformer["cuda_graph_modules"] = stated["cuda_graphs"].split()
    # Megatron-Bridge turns this on with FP8. It has no blockwise form, and MXFP8 weights travel in bf16.
    has_one_scale = recipe.training.precision == "fp8" and recipe.training.fp8.scaling in PER_TENSOR
    gathers_fp8 = row["group"] == "bridge" and has_one_scale
    return {"transformer": transformer, "ddp": {"fp8_param_gather": gathers_fp8}}


def _switches(row: Row, recipe: Recipe) -> list[Json]:
    group, is_lora = row["group"], recipe.peft.is_on
    is_tuned = group in TUNED
    overlaps = is_tuned and not is_lora
    communication = {
        "overlapGradReduce": overlaps,
        "overlapParamGather": overlaps,
        "tensorOverlap": overlaps and recipe.parallelism.sequence and not recipe.model.moe.experts,
        "gradReduceInFp32": not is_tuned,
    }
    switches: list[Json] = [{"communication": communication}]
    # Megatron-Bridge takes Transformer Engine's loss, which writes over the logits as Kubetron's own does.
    transformer: Json = {"cross_entropy_loss_fusion": group != "bridge"}
    if group == "bridge" and row["precision"] == "FP8" and row["release"] >= "26.02":
        switches.append({"training": {"fp8": {"scaling": "tensorwise"}}})  # its recipes have no delayed FP8
    if row["task"] != "pretrain":
        tokenizer = {"type": "huggingface", "path": "tokenizer"}
        switches.append({"data": {"format": "squad", "packing": True, "tokenizer": tokenizer}})
    if is_tuned and recipe.model.moe.experts:
        transformer |= {"moe_router_fusion": True, "apply_rope_fusion": True}
    if is_lora:
        switches.append({"peft": {"targets": ["linear_qkv"]}})
    if group in BEFORE_FUSED_ATTENTION:
        switches += [DROPOUT, {"optimizer": {"distributed": False}}]
        transformer["attention_backend"] = "unfused"
    if "deterministic mode" in row["notes"]:
        switches += [DROPOUT, {"model": {"tiedEmbeddings": False}}]
        switches += [{"env": [{"name": "NVTE_ALLOW_NONDETERMINISTIC_ALGO", "value": "0"}]}]
        transformer |= {"deterministic_mode": True, "gradient_accumulation_fusion": False}
    return [*switches, {"megatron": {"transformer": transformer}}]
