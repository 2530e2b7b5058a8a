"""Tokens/s and MFU of llama32_1b in bf16 on one GPU, beside transformers' Llama with torch.compile."""

import argparse
import math
import sys
from itertools import count
from statistics import median
from typing import TYPE_CHECKING

from turns import Clock, Side, TrainingLoop, kubetron_loop, recipe_of, warmed_up

from kubetron.parallelism.grid import microbatches
from kubetron.planning.parameters import total_parameters
from kubetron.planning.time import model_flops
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.contract import WorkerContext

if TYPE_CHECKING:
    from transformers import LlamaConfig

# Dense bf16, by words in the device's name. The first that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
STEPS_A_TURN = 2
SHRUNKEN = {
    "layers": 2,
    "hiddenSize": 64,
    "ffnHiddenSize": 256,
    "attentionHeads": 4,
    "kvHeads": 2,
    "headDim": 16,
    "vocabSize": 512,
}


def llama_config(recipe: Recipe) -> "LlamaConfig":
    from transformers import LlamaConfig

    model = recipe.model
    return LlamaConfig(
        num_hidden_layers=model.layers,
        hidden_size=model.hidden_size,
        intermediate_size=model.ffn_hidden_size,
        num_attention_heads=model.attention_heads,
        num_key_value_heads=model.kv_heads,
        head_dim=model.head_dim,
        vocab_size=model.vocab_size,
        tie_word_embeddings=model.tied_embeddings,
        rms_norm_eps=model.norm_epsilon,
        initializer_range=model.init_std,
        max_position_embeddings=recipe.training.sequence_length,
        # Without Llama 3's scaling, which changes the values of a table and none of the work.
        rope_parameters={"rope_type": "default", "rope_theta": model.rope.base},
        use_cache=False,
        attn_implementation="sdpa",
    )


def transformers_loop(ctx: WorkerContext, clock: Clock) -> None:
    """bf16 passes over fp32 weights and moments, as ours. It reads nothing back on the clock."""
    import torch
    from transformers import LlamaForCausalLM

    from kubetron_trainer.data_formats import mock_splits

    recipe, device = ctx.recipe, "cuda" if clock.on_gpu else "cpu"
    adam, size, passes = recipe.optimizer, recipe.training.global_batch_size, microbatches(recipe)
    with torch.device(device):
        model = LlamaForCausalLM(llama_config(recipe)).train()
    if model.num_parameters() != total_parameters(recipe):
        sys.exit(f"the models differ: {model.num_parameters()} and {total_parameters(recipe)} parameters")
    optimizer = torch.optim.AdamW(
        model.parameters(), adam.lr, (adam.beta1, adam.beta2), adam.epsilon, adam.weight_decay, fused=True
    )
    compiled = torch.compile(model, backend="inductor" if clock.on_gpu else "aot_eager")
    samples, losses = mock_splits(recipe).train, {}
    for step in count(1):
        clock.tick(lambda: {number: float(loss) for number, loss in losses.items()})
        tokens = torch.stack([samples[(step - 1) * size + row]["tokens"] for row in range(size)])
        tokens = tokens.pin_memory().to(device, non_blocking=True) if clock.on_gpu else tokens
        for rows in tokens.chunk(passes):
            with torch.autocast(device, torch.bfloat16):
                loss = compiled(input_ids=rows, labels=rows).loss / passes
            loss.backward()
            losses[step] = losses.get(step, 0) + loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), adam.clip_grad)
        optimizer.step()
        optimizer.zero_grad()


def measure(recipe: Recipe, loop: TrainingLoop, turns: int) -> Side:
    """Alone on the device: the two would not fit together."""
    with warmed_up(recipe, loop) as (side,):
        for _ in range(turns):
            side.take_turn(STEPS_A_TURN)
    if not side.losses or not all(map(math.isfinite, side.losses.values())):
        sys.exit(f"{loop.__name__} diverged: {side.losses}")
    return side


def gpu_name() -> str:
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU; --device cpu tries the script on a shrunken model")
    return torch.cuda.get_device_name()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu", help="cpu is a smoke test")
    parser.add_argument("--sequence-length", type=int, help="default: 4096, or 64 on the CPU")
    parser.add_argument("--micro-batch-size", type=int, default=2)
    parser.add_argument("--microbatches", type=int, default=8, help="in a step")
    parser.add_argument("--turns", type=int, default=5, help=f"of {STEPS_A_TURN} steps each")
    parser.add_argument("--peak-tflops", type=float, help="dense bf16; known for A100, H100 and H200")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "gpu"
    name = gpu_name() if on_gpu else "the CPU, shrunken (the figures mean nothing)"
    peak = arguments.peak_tflops or next((peak for words, peak in PEAK_TFLOPS.items() if words in name), None)
    length = arguments.sequence_length or (4096 if on_gpu else 64)
    size = arguments.micro_batch_size * arguments.microbatches
    training = {"sequenceLength": length, "microBatchSize": arguments.micro_batch_size, "precision": "bf16"}
    recipe = recipe_of(
        {
            "preset": "llama32_1b",
            "resources": {"device": arguments.device},
            "model": {} if on_gpu else SHRUNKEN,
            "training": training | {"globalBatchSize": size},
        }
    )

    print(f"llama32_1b in bf16 on {name}: {size} sequences of {length} tokens a step", flush=True)
    speeds, flops_a_token = [], model_flops(recipe) / (size * length)
    for label, loop in (("Kubetron", kubetron_loop), ("transformers", transformers_loop)):
        side = measure(recipe, loop, arguments.turns)
        rates = [size * length / seconds for seconds in side.wall]
        speeds.append(speed := median(rates))
        mfu = f"{speed * flops_a_token / (peak * 1e12):.1%}" if peak else "needs --peak-tflops"
        first, *_, last = side.losses.values()
        print(
            f"{label}: {speed:,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f}), MFU {mfu}, "
            f"loss {first:.3f} to {last:.3f}",
            flush=True,
        )
    print(f"Kubetron has {speeds[0] / speeds[1]:.3f}x the tokens/s of transformers")


if __name__ == "__main__":
    main()
