"""The rows of published_runs.csv as recipes. Each row names its source, and a blank was not published."""

import csv
import re
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

from kubetron.planning.hardware import GPUS
from kubetron.recipe.base import Json
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import find_basis, resolve
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules import check

type Row = dict[str, str]

DIMENSIONS = {
    "layers": "layers",
    "hidden": "hiddenSize",
    "ffn": "ffnHiddenSize",
    "heads": "attentionHeads",
    "kv_heads": "kvHeads",
    "vocab": "vocabSize",
}
PRESETS = {
    "llama31?8b": "llama3_8b",
    "llama31?70b": "llama3_70b",
    "llama31405b": "llama31_405b",
    "deepseekv3": "deepseek_v3",
    "qwen3(moe)?30b": "qwen3_30b_a3b",
    "qwen3235b": "qwen3_235b_a22b",
    "deepseekv2": "deepseek_v2_lite",
}
# In the order of DIMENSIONS.
WITHOUT_PRESET = {
    "llama27b": (32, 4096, 11008, 32, 32, 32000),
    "llama213b": (40, 5120, 13824, 40, 40, 32000),
    "llama270b": (80, 8192, 28672, 64, 8, 32000),
    "gpt35b": (24, 4096, 16384, 32, 32, 51200),
    "gpt320b": (44, 6144, 24576, 48, 48, 51200),
    "nemotron8b": (32, 4096, 16384, 32, 32, 256000),
    "nemotron22b": (40, 6144, 24576, 48, 48, 256000),
    "nemotron415b": (32, 6144, 24576, 48, 8, 256000),
    "nemotron340b": (96, 18432, 73728, 96, 8, 256000),
    "nemotron4340b": (96, 18432, 73728, 96, 8, 256000),
    "gpt3175b": (96, 12288, 49152, 96, 96, 51200),
}
DEEPSEEK_V2 = {
    "mla": {"qRank": 1536},
    "moe": {"experts": 160, "ffnHiddenSize": 1536, "sharedFfnHiddenSize": 3072, "permuteFusion": True},
}
# GPT-3's learned positions and biases are left out: they are slight, and no recipe has them.
GPT_3 = {"norm": "layernorm", "activation": "gelu", "tiedEmbeddings": True}
# Nemotron's squared ReLU moves as many bytes as a GELU.
NEMOTRON = {"norm": "layernorm", "activation": "gelu"}
FP8 = {"FP8": "delayed", "FP8-CS": "tensorwise", "FP8-blockwise": "blockwise", "MXFP8": "mxfp8"}
MODULES = {"norm": "layernorm", "act": "moe_act", "shared_expert": "shared_experts", "selective": "core_attn"}


class InexpressibleError(Exception):
    pass


def rows() -> Iterator[Row]:
    with Path(__file__).with_name("published_runs.csv").open(encoding="utf-8", newline="") as file:
        yield from csv.DictReader(file)


def spec_of(row: Row) -> Json:
    """What a row does not state takes the recipe's default, and never a preset's tuning."""
    if row["check"]:
        raise InexpressibleError("the row contradicts itself")
    return reduce(merge, [_model(row), _resources(row), _training(row), _parallelism(row)])


def recipe_of(spec: Json) -> Recipe:
    try:
        recipe = resolve(spec, find_basis(spec, {}), folder="published")
        errors = [problem for problem in check(recipe) if not problem.is_warning]
    except RecipeError as error:
        errors = error.problems
    if errors:
        raise InexpressibleError(f"the rules refuse its {errors[0].field}")
    return recipe


def gpu_mib(row: Row) -> int | None:
    """Where the card has more memory than its model usually does."""
    return 96 * 1024 if "96GB" in row["gpu"] else None


def _model(row: Row) -> Json:
    name = re.sub("[^a-z0-9]", "", row["model"].lower())
    stated = {field: int(row[column]) for column, field in DIMENSIONS.items() if row[column]}
    if preset := next((preset for pattern, preset in PRESETS.items() if re.match(pattern, name)), None):
        model = merge(stated, DEEPSEEK_V2 if name.startswith("deepseekv2") else {})
        if "capacity factor 1 with padding" in row["notes"] or "tokendrop" in name:
            model = merge(model, {"moe": {"capacityFactor": 1, "padToCapacity": True, "expertBias": False}})
        if preset == "deepseek_v3" and not name.endswith("wmtp"):
            model["mtp"] = {"layers": 0}
        return {"preset": preset, "model": model}
    stated = dict(zip(DIMENSIONS.values(), WITHOUT_PRESET.get(name, ()), strict=False)) | stated
    if "hiddenSize" not in stated:
        raise InexpressibleError("the row does not give the architecture, and no preset has it")
    style = {} if name.startswith("llama") else NEMOTRON if name.startswith("nemotron") else GPT_3
    return {"model": {"ffnHiddenSize": 4 * stated["hiddenSize"]} | style | stated}


def _resources(row: Row) -> Json:
    device, count = row["gpu"].partition("-")[0], int(row["gpus"])
    if device not in GPUS:
        raise InexpressibleError(f"no recipe names the GPU ({device or 'not stated'})")
    per_node = next(size for size in (8, 4, 2, 1) if count % size == 0)
    return {"resources": {"device": device, "nodes": count // per_node, "devicesPerNode": per_node}}


def _training(row: Row) -> Json:
    precision = row["precision"]
    if precision not in ("BF16", "FP16", *FP8):
        raise InexpressibleError(f"no recipe has the precision ({precision})")
    modules = [MODULES.get(word, word) for word in row["recompute"].split(", ")]
    recompute: Json = {"granularity": "selective", "modules": modules}
    if row["recompute"] in ("", "none", "full"):
        recompute = {"granularity": row["recompute"] or "none"}
    training = {
        "steps": 100,
        "globalBatchSize": int(row["gbs"]),
        "microBatchSize": int(row["mbs"] or 1),
        "sequenceLength": int(row["seq_len"]),
        "precision": "fp8" if precision in FP8 else precision.lower(),
        "recompute": recompute,
    }
    return {
        "training": training | ({"fp8": {"scaling": FP8[precision]}} if precision in FP8 else {}),
        "optimizer": {"precisionAware": False},
        "communication": {"gradReduceInFp32": True},
        "data": {"format": "mock"},
        **({"peft": {"method": "lora"}, "initFrom": {"checkpoint": "base"}} if row["task"] == "lora" else {}),
    }


def _parallelism(row: Row) -> Json:
    columns = {"tp": "tensor", "pp": "pipeline", "vp": "virtualPipeline", "cp": "context", "ep": "expert"}
    sizes: Json = {field: int(row[column] or 1) for column, field in columns.items()}
    sizes["expertTensor"] = int(row["etp"] or (1 if sizes["expert"] > 1 else sizes["tensor"]))
    sizes["sequence"] = sizes["tensor"] > 1 and row["sp"] != "0"
    sizes["fsdp"] = row["fsdp"] not in ("", "0", "1")
    exchange = {"cp_comm_type": "a2a"} if "CP by all-to-all" in row["notes"] else {}
    return {"parallelism": sizes | {"pipelineLayout": "auto"}, "megatron": {"transformer": exchange}}
