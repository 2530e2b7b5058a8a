"""What the trainer relies on inside Megatron and torch: see docs/megatron-upgrade.md."""

import ast
import inspect
import logging
import pkgutil
import re
from importlib import import_module
from pathlib import Path
from textwrap import dedent

import pytest

import kubetron_trainer
from kubetron_trainer import quiet
from kubetron_trainer.worker import train
from tests.training.harness import in_worker, run

TRAINER = Path(kubetron_trainer.__file__).parent
COMPAT = TRAINER / "compat"

# Each name that compat/ uses, overrides or replaces, under its owner. A function has its parameters, where
# `...` stands for any that compat/ only passes on. None is for a name that only has to exist.
INTERNALS = {
    "megatron.core.datasets.gpt_dataset:GPTDataset": {"_build_document_sample_shuffle_indices": "self"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo": None},
    "megatron.core.models.bert.bert_lm_head": {"LNImpl": None},
    "megatron.core.models.bert.bert_model:BertModel": {
        "_sanity_check_attention_and_get_attn_mask_dimension": "self"
    },
    "megatron.core.models.common.embeddings:RotaryEmbedding": {
        "_apply_scaling": "self freqs factor ... original_max_position_embeddings"
    },
    "megatron.core.models.gpt:GPTModel": {
        "_apply": "self fn ...",
        "_preprocess": "self ... padding_mask ...",
        "_postprocess": (
            "self hidden_states input_ids position_ids labels rotary_pos_emb"
            " ... loss_mask ... attention_mask ..."
        ),
    },
    "megatron.core.optimizer:DistributedOptimizer": {"_get_model_param_range_map": "self param"},
    "megatron.core.optimizer.clip_grads": {"l2_norm_impl": None, "multi_tensor_scale_impl": None},
    "megatron.core.utils": {  # the stand-ins that those two hold until compat/ replaces them
        "local_multi_tensor_l2_norm": "chunk_size noop_flag tensor_lists per_tensor ...",
    },
    "megatron.core.transformer.attention:SelfAttention": {
        "_adjust_key_value_for_inference": "self inference_context query key value rotary_pos_emb ...",
        "_yarn_concentration_factor": None,
    },
    "megatron.core.transformer.moe.router:TopKRouter": {
        "_apply_expert_bias": "self routing_map padding_mask",
        "attach_and_log_load_balancing_loss": "self ... valid_token_count ...",
    },
    "megatron.core.transformer.multi_latent_attention:MLASelfAttention": {
        "_qkv_down_projection": "self hidden_states",
        "_resolve_qk_norm_config": "self submodules",
    },
    "megatron.core.transformer.transformer_layer:TransformerLayer": {
        "_forward_attention": "self hidden_states attention_mask ... rotary_pos_emb ...",
        "_forward_mlp": "self hidden_states ...",
    },
    "torch.distributed": {"_broadcast_coalesced": None},
    "torch": {"_C": None, "_foreach_copy_": None, "_foreach_mul_": None, "_foreach_norm": None},
    "torch._C": {"_distributed_c10d": None},
    "torch._C._distributed_c10d": {"_dump_fr_trace": None, "_dump_nccl_trace": None},
    "torch.cuda": {"_lazy_call": None},
    "torch.distributed:ProcessGroupGloo": {"_Options": None},
    "torch.distributed:ProcessGroupGloo._Options": {"_devices": None, "_threads": None, "_timeout": None},
    "torch.distributed.distributed_c10d": {"_pickler": None, "_unpickler": None},
    "torch.distributed.tensor:DTensor": {"_local_tensor": None},
    "torch.numa.binding": {
        "_bind_all_threads_in_current_process_to_logical_cpus": "logical_cpu_indices",
        "_get_logical_cpus_to_bind_to": "gpu_index numa_options",
    },
    "torch.utils": {"_device": None},
    "transformers.utils.chat_template_utils": {"_compile_jinja_template": "chat_template"},
    "torch.utils._device": {"_device_constructors": ""},
}
LISTED = {name for names in INTERNALS.values() for name in names}


def private(names):
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name or "")}


def imported_names(tree):
    """Every part of every import."""
    dotted = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    dotted += [node.name for node in ast.walk(tree) if isinstance(node, ast.alias)]
    return {part for name in dotted for part in name.split(".")}


def is_on_self(attribute):
    return ast.unparse(attribute.value) in ("self", "super()")


def attributes_set_on_self(tree):
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in attributes if is_on_self(node) and isinstance(node.ctx, ast.Store)}


def internals_in(source):
    """The private names that a module of compat/ takes from others, and the names that it replaces."""
    tree = ast.parse(source)
    modules = {node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    used, replaced = imported_names(tree), set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id=owner), ctx=ast.Store()) if owner in modules:
                replaced.add(node.attr)
            case ast.Call(
                func=ast.Attribute(value=ast.Name(id="patch")), args=[_, ast.Constant() as name, *_]
            ):
                replaced.add(name.value)
            case ast.ClassDef(bases=[_, *_]):
                used |= {method.name for method in node.body if isinstance(method, ast.FunctionDef)}
            case ast.Attribute(attr=name) | ast.keyword(arg=name) | ast.Constant(value=str(name)):
                used.add(name)
    return private(used - attributes_set_on_self(tree)) | replaced


def test_the_list_has_every_internal_that_compat_names_and_no_other_private_one():
    found = {name for path in COMPAT.glob("*.py") for name in internals_in(path.read_text())}
    assert found - LISTED == set()
    assert private(LISTED) - found == set()


@pytest.mark.parametrize(
    "source",
    [
        "layer._new()",
        "from megatron.core import _new",
        "import megatron._new.module",
        "getattr(module, '_new')",
        "_patch(module, _new=None)",
        "class Ours(Theirs):\n def _new(self): pass",
        "class Ours(Theirs):\n def forward(self): return self._new",
        "from megatron.core import module\nmodule.new = None",
        "patch.object(module, 'new', None)",
    ],
)
def test_each_way_to_reach_an_internal_is_found(source):
    assert internals_in(source) in ({"_new"}, {"new"})


def source_of(kind):
    try:
        return ast.parse(dedent(inspect.getsource(kind)))
    except (OSError, TypeError):  # it is built in, or was made by a call
        return ast.parse("")


def members_of(*kinds):
    """With the attributes that only an instance has."""
    return {name for kind in kinds for name in (*vars(kind), *attributes_set_on_self(source_of(kind)))}


def describe_internals():
    """The parameters of each listed function, "present" for any other name, or "missing"."""
    found = {}
    for path, names in INTERNALS.items():
        owner = pkgutil.resolve_name(path)
        for name, parameters in names.items():
            if not (hasattr(owner, name) or (inspect.isclass(owner) and name in members_of(*owner.__mro__))):
                found[path, name] = "missing"
            elif parameters is None:
                found[path, name] = "present"
            else:
                found[path, name] = " ".join(inspect.signature(getattr(owner, name)).parameters)
    return found


def test_each_internal_exists_with_the_parameters_that_compat_relies_on():
    changed = {}
    for (path, name), found in in_worker(describe_internals).items():
        expected = INTERNALS[path][name]
        pattern = "present" if expected is None else expected.replace(" ...", r"( \w+)*")
        if not re.fullmatch(pattern, found):
            changed[f"{path}.{name}"] = found
    assert changed == {}


def inherited_private_names():
    """For each class of the trainer, the private names of Megatron's or torch's that it overrides or uses."""
    found = {}
    for module in pkgutil.walk_packages(kubetron_trainer.__path__, "kubetron_trainer."):
        if module.name.endswith("__main__"):
            continue
        for _, kind in inspect.getmembers(import_module(module.name), inspect.isclass):
            bases = [base for base in kind.__mro__ if base.__module__.startswith(("megatron.", "torch."))]
            if kind.__module__ != module.name or not bases:
                continue
            tree = source_of(kind)
            used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            used |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
            found[f"{module.name}.{kind.__name__}"] = private(used) & members_of(*bases)
    return found


def test_only_compat_overrides_or_uses_a_private_member_of_a_base_class():
    """ruff's SLF001 refuses private members of any object but `self` and `super()`."""
    found = in_worker(inherited_private_names)
    assert "_postprocess" in found["kubetron_trainer.compat.models.PatchedGptModel"]
    assert found["kubetron_trainer.kernels.local.RotaryAttention"] == set()
    outside = {kind: names for kind, names in found.items() if names and ".compat." not in kind}
    assert outside == {}


def test_only_compat_imports_a_private_name_or_patches():
    for path in TRAINER.rglob("*.py"):
        if path.parent != COMPAT:
            names = imported_names(ast.parse(path.read_text()))
            assert private(names) == set(), path
            assert "unittest" not in names, path


def train_and_note_hidden_messages(ctx, channel):
    seen = []

    def note(record):
        seen.append((record.name, record.levelno, record.getMessage()))
        return True

    for name in quiet.DEPRECATION_NOTICES:
        logging.getLogger(name).filters.insert(0, note)
    return train(ctx, channel), seen


def test_what_megatron_deprecates_still_trains_and_saves_with_only_a_notice(tmp_path):
    """A notice that has changed or gone means that its section of docs/megatron-upgrade.md is out of date."""
    ((finished, seen),) = run(
        tmp_path, {"training": {"steps": 1}}, work=train_and_note_hidden_messages
    ).results
    assert finished
    notices = [(name, level, text) for name, level, text in seen if level >= logging.WARNING]
    assert [(name, level) for name, level, _ in notices] == [
        ("megatron.core.models.gpt.gpt_model", logging.WARNING),
    ]
    for (name, _, text), replacement in zip(notices, ("`HybridModel`",), strict=True):
        assert quiet.DEPRECATION_NOTICES[name] in text
        assert replacement in text
