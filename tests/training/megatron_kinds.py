"""Writes the kinds of the installed Megatron's fields: `python -m tests.training.megatron_kinds`."""

from dataclasses import fields
from enum import Enum
from importlib.resources import files
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

import yaml

FILE = Path(str(files("kubetron.recipe") / "megatron" / "kinds.yaml"))
HEADER = """\
# Every field of megatron-core's configurations, and the kinds of value that it takes. `=x` is x itself.
# Written by `python -m tests.training.megatron_kinds`.
"""


def installed_kinds():
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer.transformer_config import MLATransformerConfig

    configs = {
        "transformer": MLATransformerConfig,
        "ddp": DistributedDataParallelConfig,
        "optimizer": OptimizerConfig,
    }
    return {section: _of_config(config) for section, config in configs.items()}


def _of_config(config):
    hints = get_type_hints(config)
    return {field.name: " ".join(dict.fromkeys(_of_hint(hints[field.name]))) for field in fields(config)}


def _of_hint(hint):
    origin, members = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return [kind for member in members if member is not NoneType for kind in _of_hint(member)]
    if origin is Literal:
        return [f"={member}" for member in members]
    if origin in (list, tuple) and members and members[0] in (int, float, str):
        return [f"{'pair' if members == (int, int) else 'list'}[{members[0].__name__}]"]
    if isinstance(hint, type) and issubclass(hint, Enum):
        return [f"={member.name}" for member in hint]
    name = getattr(hint, "__name__", "")
    return [name if name in ("bool", "int", "float", "str", "dtype") else "object"]


if __name__ == "__main__":
    FILE.write_text(HEADER + yaml.safe_dump(installed_kinds(), width=200))
