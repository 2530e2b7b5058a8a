"""The planner's memory against published runs, beside Megatron's own estimate. Nothing is fitted to them."""

import argparse
import contextlib
import io
import re
import sys
from collections import defaultdict
from statistics import mean
from types import SimpleNamespace

from published import InexpressibleError, Row, gpu_mib, recipe_of, rows, spec_of

from kubetron.parallelism.grid import Grid, microbatches, padded_vocab_size
from kubetron.planning.hardware import capacity_of
from kubetron.planning.memory.estimate import peak_bytes
from kubetron.planning.storage import GIB
from kubetron.recipe.base import Json
from kubetron.recipe.merge import merge
from kubetron.recipe.schema.spec import Recipe

COMPARABLE = "max allocated, worst rank"
TARGET = 0.02
FULL_RECOMPUTE = {"training": {"recompute": {"granularity": "full"}}}
HALF_GRADIENTS = {"communication": {"gradReduceInFp32": False}}
HALF_MOMENTS = {"optimizer": {"precisionAware": True}}
# What NVIDIA's script for a run sets, and its row omits. docs/memory.md names the scripts.
FROM_SCRIPTS = {
    "bridge-253": HALF_GRADIENTS,
    "nemo-002": HALF_GRADIENTS,
    "nemo-015": HALF_GRADIENTS | HALF_MOMENTS,
}


def megatron_gib(recipe: Recipe) -> float:
    from megatron.training.theoretical_memory_usage import report_theoretical_memory

    model, moe, mla, grid = recipe.model, recipe.model.moe, recipe.model.mla, Grid.of(recipe)
    arguments = SimpleNamespace(
        add_bias_linear=False,
        data_parallel_size=grid.data * grid.context,  # it knows nothing of CP
        expert_model_parallel_size=grid.expert,
        expert_tensor_parallel_size=grid.expert_tensor,
        ffn_hidden_size=model.ffn_hidden_size,
        group_query_attention=model.kv_heads < model.attention_heads,
        hidden_size=model.hidden_size,
        hybrid_layer_pattern=None,
        kv_channels=model.head_dim,
        kv_lora_rank=mla.kv_rank,
        micro_batch_size=recipe.training.micro_batch_size,
        moe_ffn_hidden_size=moe.ffn_hidden_size,
        moe_latent_size=None,
        moe_layer_freq=[int(layer >= moe.dense_layers) for layer in range(model.layers)],
        moe_router_topk=moe.top_k,
        moe_shared_expert_intermediate_size=moe.shared_ffn_hidden_size or None,
        mtp_num_layers=model.mtp.layers or None,
        multi_latent_attention=bool(mla.kv_rank),
        normalization="RMSNorm",
        num_attention_heads=model.attention_heads,
        num_experts=moe.experts or None,
        num_layers=model.layers,
        num_query_groups=model.kv_heads,
        padded_vocab_size=padded_vocab_size(recipe),
        pipeline_model_parallel_size=grid.pipeline,
        q_lora_rank=mla.q_rank or None,
        qk_head_dim=model.head_dim,
        qk_pos_emb_head_dim=mla.rope_head_dim,
        # Only this has it assume a fused attention kernel, which the runs had.
        recompute_granularity="selective",
        seq_length=recipe.training.sequence_length // grid.context,
        sequence_parallel=recipe.parallelism.sequence or grid.tensor == 1,
        swiglu=model.activation == "swiglu",
        tensor_model_parallel_size=grid.tensor,
        untie_embeddings_and_output_weights=not model.tied_embeddings,
        use_distributed_optimizer=True,
        v_head_dim=mla.value_head_dim,
        virtual_pipeline_model_parallel_size=None,
        world_size=grid.world,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        return float(report_theoretical_memory(arguments, microbatches(recipe))[-1]) / 1024


def compare(measured: list[Row]) -> float:
    errors: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    print(
        f"{'GiB':18}{'model':18}{'layout':16}{'measured':>9}{'Kubetron':>17}{'SimuMax':>17}{'Megatron':>17}"
    )
    for row in measured:
        recipe, real = recipe_of(spec_of(row)), float(row["peak_mem"])
        theirs = float(re.findall(r"and ([\d.]+) GiB", row["notes"])[0])
        estimates = (peak_bytes(recipe) / GIB, theirs, megatron_gib(recipe))
        for name in (row["model"], "all"):
            errors[name].append(tuple(abs(estimate / real - 1) for estimate in estimates))
        cells = "".join(f"{estimate:9.2f}{estimate / real - 1:+8.1%}" for estimate in estimates)
        print(f"{row['id']:18}{row['model']:18}{Grid.of(recipe)!s:16}{real:9.2f}{cells}")
    print("No constant is fitted, so each model's error is also its error when it is left out.")
    for name in sorted(errors, key="all".__eq__):
        cells = "".join(f"{mean(column):17.2%}" for column in zip(*errors[name], strict=True))
        print(f"{'mean error':18}{name:18}{f'{len(errors[name])} rows':25}{cells}")
    return mean(ours for ours, *_ in errors["all"])


def admission(row: Row) -> str:
    def fits(spec: Json) -> bool:
        recipe = recipe_of(spec)
        return peak_bytes(recipe) <= capacity_of(recipe.resources.device, gpu_mib(row)).bytes

    spec = merge(spec_of(row), FROM_SCRIPTS.get(row["id"], {}))
    source = ", with its script's precision" if row["id"] in FROM_SCRIPTS else ""
    if fits(spec):
        return f"fits as stated{source}"
    # torchtitan's "selective" picks operations by a policy that its rows do not give.
    is_unsaid = not row["recompute"] or (row["framework"], row["recompute"]) == ("torchtitan", "selective")
    return f"fits with recompute{source}" if is_unsaid and fits(merge(spec, FULL_RECOMPUTE)) else "REFUSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", action="store_true", help="list the rows of each outcome")
    lists_rows = parser.parse_args().rows
    outcomes, ran = defaultdict(list), [row for row in rows() if row["outcome"] == "ran"]
    for row in ran:
        try:
            outcomes[admission(row)].append(row["id"])
        except InexpressibleError as reason:
            outcomes[f"left out: {reason}"].append(row["id"])
    for row in (row for row in ran if row["peak_mem_kind"] not in ("", COMPARABLE)):
        outcomes[f"not in the means: its memory is '{row['peak_mem_kind']}'"].append(row["id"])
    for outcome, names in sorted(outcomes.items()):
        print(f"{len(names):4} {outcome}" + f": {' '.join(names)}" * (lists_rows or outcome == "REFUSED"))
    error = compare([row for row in ran if row["peak_mem_kind"] == COMPARABLE])
    sys.exit(error > TARGET or "REFUSED" in outcomes)


if __name__ == "__main__":
    main()
