"""Keeps the values of `env` out of what is written down.

Any of them may be a token, and a run's folder is read by more people than its recipe is. So none is written,
whatever its name. Only the warning at apply has to guess which are tokens.
"""

import re
from collections.abc import Iterator
from typing import Any

from kubetron.recipe.base import Json
from kubetron.recipe.problems import Problem

_TOKEN_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|_PASS|KEY|CREDENTIALS?)(_?[0-9]+)?$", re.IGNORECASE)
# A switch, a small number, a file, or another variable.
_NO_TOKEN = re.compile(r"true|false|[0-9]{1,4}|0x[0-9a-f]{1,4}|\.?/[-\w./]*|\$\(\w+\)", re.IGNORECASE)
_TOKEN_VALUE = re.compile(
    r"\b(hf_|gh[opsu]_|github_pat_|glpat-|sk-|xox[bp]-|nvapi-|AKIA|eyJ)[-\w]{16}"
    r"|://[^/:@\s]*:[^/@\s$][^/@\s]*@"  # a URL with a password
    r"|PRIVATE KEY-----"
)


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


def token_warnings(values: Any, field: str = "") -> Iterator[Problem]:
    """A warning for each variable, in any `env` list of a spec, whose name or value is like a token's."""
    if isinstance(values, dict):
        for key, value in values.items():
            yield from token_warnings(value, f"{field}.{key}".lstrip("."))
    elif isinstance(values, list) and field.rpartition(".")[2] == "env":
        for name in (item.get("name") for item in values if _looks_like_a_token(item)):
            message = f"{name} looks like a token, which all who may read this resource or its pods can see"
            way = "huggingface.tokenSecretRef" if name == "HF_TOKEN" else "valueFrom.secretKeyRef"
            fix = f"put it in a Secret and use {way}; with no cluster, export it in your shell"
            yield Problem(field, message, fix, is_warning=True)
    elif isinstance(values, list):
        for index, item in enumerate(values):
            yield from token_warnings(item, f"{field}[{index}]")


def _looks_like_a_token(variable: Any) -> bool:
    if not _has_value(variable):
        return False
    name, value = str(variable.get("name")), str(variable["value"])
    return bool(_TOKEN_VALUE.search(value) or (_TOKEN_NAME.search(name) and not _NO_TOKEN.fullmatch(value)))


def _has_value(variable: object) -> bool:
    return isinstance(variable, dict) and variable.get("value") not in (None, "")


def _from_secret(variable: Json, secret: str) -> Json:
    key = re.sub(r"[^-._a-zA-Z0-9]", "_", str(variable.get("name")))  # a Secret's keys allow no more
    return {"name": variable.get("name"), "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
