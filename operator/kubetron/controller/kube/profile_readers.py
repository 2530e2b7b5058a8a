"""Keeps the chart's role for tenants to the profiles that hold no token.

RBAC cannot tell a tenant from anyone else who is signed in, and cannot hide a field. So the chart's role has
no rules until a leader has looked at the profiles, and an upgrade shows no token that was stored before it.
"""

import asyncio
import time
from collections.abc import Mapping

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.manifests import kinds, names
from kubetron.recipe.base import Json
from kubetron.recipe.env import token_warnings
from kubetron.recipe.schema.spec import GROUP

ROLE = f"{names.OPERATOR}-profile-reader"
LOOK_SECONDS = 0.5
READ_AGAIN_SECONDS = 60  # a tool that replaces the chart's objects takes the rules away


def reader_rules(profiles: Mapping[str, Json]) -> list[Json]:
    """A list would show every profile, so one token takes `list` away. A watch would show the next one."""
    kind = {"apiGroups": [GROUP], "resources": [kinds.PROFILE.plural]}
    shown = sorted(name for name, spec in profiles.items() if not any(token_warnings(spec)))
    if len(shown) == len(profiles):
        return [kind | {"verbs": ["get", "list"]}]
    return [kind | {"verbs": ["get"], "resourceNames": shown}] if shown else []


async def share_profiles(api: Api, cache: Cache) -> None:
    """Runs for ever, and raises if the role cannot be read or written."""
    while True:
        await cache.current.wait()
        profiles, due = dict(cache.profiles.by_name()), time.monotonic() + READ_AGAIN_SECONDS
        rules, role = reader_rules(profiles), await api.get(kinds.CLUSTER_ROLE, None, ROLE)
        if role and (role.get("rules") or []) != rules:
            await api.replace(role | {"rules": rules})
        while profiles == cache.profiles.by_name() and time.monotonic() < due:
            await asyncio.sleep(LOOK_SECONDS)
