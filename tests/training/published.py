"""Tiny models as transformers writes them, made without any of Kubetron's code."""

import json
from dataclasses import dataclass
from pathlib import Path

from kubetron.huggingface.config import read_config
from kubetron.recipe.merge import merge
from tests.training.harness import TINY, recipe_of, run_recipe

SIZES = {
    "vocab_size": 200,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GROUPED = {"num_key_value_heads": 2}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"factor": 40.0, "mscale": 0.7, "mscale_all_dim": 0.7, "original_max_position_embeddings": 64}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 12,
    "n_shared_experts": 2,
    "max_position_embeddings": 2560,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4} | YARN,
}
CONFIGS = {
    "llama": GROUPED
    | {
        "max_position_embeddings": 131072,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0} | LLAMA3,
    },
    "qwen3": GROUPED | {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": GROUPED
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "norm_topk_prob": True},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 20, "n_group": 4, "topk_group": 2},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}
BLOCK = (5, 7)  # which divides no tensor, and no rank's share of one
# The first step has rate 0, so it leaves the weights as they came.
UNCHANGING = {"training": {"steps": 1}, "schedule": {"warmupSteps": 5}}
EXPORTED = {"export": {"format": "huggingface"}}


@dataclass(frozen=True)
class Published:
    folder: Path

    @property
    def expected(self):
        """The same model in a folder of plain fp32 weights."""
        plain = self.folder.with_name(f"{self.folder.name}-plain")
        return plain if plain.exists() else self.folder

    def recipe(self, *changes, ranks=1):
        model = read_config(json.loads((self.folder / "config.json").read_bytes())).model
        fields = model.model_dump(by_alias=True, exclude_unset=True)
        if model.moe.expert_bias:
            fields["moe"]["biasUpdateRate"] = 1e-30
        origin = {"initFrom": {"huggingface": str(self.folder)}, "resources": {"devicesPerNode": ranks}}
        return recipe_of(*changes, base=merge(TINY | {"model": fields}, origin))

    def run(self, folder, *changes, ranks=1, **options):
        return run_recipe(folder, self.recipe(*changes, ranks=ranks), ranks, **options)


def publish_all(root):
    """Call it inside a worker."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, BertForPreTraining

    torch.manual_seed(0)
    for kind, settings in CONFIGS.items():
        config = AutoConfig.for_model(kind, **SIZES | settings)
        model = BertForPreTraining(config) if kind == "bert" else AutoModelForCausalLM.from_config(config)
        for values in model.state_dict().values():
            values += 0.1 * torch.randn_like(values)  # or a misplaced norm or bias would go unseen
        model.save_pretrained(root / kind, max_shard_size="30KB")
    _as_deepseek_publishes(root / "deepseek_v3")


def tensors_in(folder):
    from safetensors.torch import load_file

    return {name: values for file in folder.glob("*.safetensors") for name, values in load_file(file).items()}


def differing(one, other):
    first, second = tensors_in(one), tensors_in(other)
    same = {name for name in first.keys() & second.keys() if first[name].equal(second[name])}
    return sorted((first.keys() | second.keys()) - same)


def rewrite(folder, tensors=None, **settings):
    """Replaces the folder's weights with one file of these, and changes its config."""
    if tensors is not None:
        from safetensors.torch import save_file

        for file in folder.glob("model*.safetensors*"):
            file.unlink()
        save_file({name: values.clone() for name, values in tensors.items()}, folder / "model.safetensors")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | settings))


def _as_deepseek_publishes(folder):
    """With a prediction layer after the last, and with the linear layers in block-scaled FP8."""
    import shutil

    import torch

    tensors, extra = tensors_in(folder), "model.layers.2."
    for name in [name for name in tensors if name.startswith("model.layers.1.")]:
        tensors[name.replace("model.layers.1.", extra)] = tensors[name] + 0.1 * torch.randn_like(
            tensors[name]
        )
    tensors |= {
        f"{extra}{name}.weight": 1 + torch.randn(32) / 10 for name in ("enorm", "hnorm", "shared_head.norm")
    }
    tensors[f"{extra}eh_proj.weight"] = torch.randn(32, 64) / 10
    tensors[f"{extra}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    tensors[f"{extra}shared_head.head.weight"] = tensors["lm_head.weight"]
    quantized = dict(tensors)
    for name in [name for name in tensors if "_proj" in name and "eh_proj" not in name]:
        rows, columns = tensors[name].shape
        scales = (1 + torch.rand(-(-rows // BLOCK[0]), -(-columns // BLOCK[1]))) / 100
        spread = torch.kron(scales, torch.ones(BLOCK))[:rows, :columns]
        small = (tensors[name] / spread).to(torch.float8_e4m3fn)
        quantized |= {name: small, f"{name}_scale_inv": scales}
        tensors[name] = small.float() * spread
    rewrite(folder, tensors, num_nextn_predict_layers=1)
    shutil.copytree(folder, folder.with_name(f"{folder.name}-plain"))
    rewrite(folder, quantized, quantization_config={"quant_method": "fp8", "weight_block_size": BLOCK})
