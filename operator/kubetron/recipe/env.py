"""Keeps the values of `env` out of what is written down.

Any of them may be a token, and a run's folder is read by more people than its recipe is. So none is written,
whatever its name.
"""

import re
from typing import Any

from kubetron.recipe.base import Json


def without_env_values(values: Any, secret: str) -> Any:
    """A copy of any part of a launch in which each `env` list, a container's too, reads from this Secret.

    A variable that was only dropped or emptied would let the copy run without it, unnoticed.
    """
    if isinstance(values, list):
        return [without_env_values(item, secret) for item in values]
    if not isinstance(values, dict):
        return values
    copy = {key: without_env_values(value, secret) for key, value in values.items()}
    if isinstance(copy.get("env"), list):
        copy["env"] = [_from_secret(item, secret) if _has_value(item) else item for item in copy["env"]]
    return copy


def _has_value(variable: object) -> bool:
    return isinstance(variable, dict) and variable.get("value") not in (None, "")


def _from_secret(variable: Json, secret: str) -> Json:
    key = re.sub(r"[^-._a-zA-Z0-9]", "_", str(variable.get("name")))  # a Secret's keys allow no more
    return {"name": variable.get("name"), "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
