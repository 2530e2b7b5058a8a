"""Lays one set of values over another: preset, then profile, then recipe."""

from typing import Any

from kubetron.recipe.base import Json
from kubetron.recipe.pod_template import is_list_of_maps, strategic_merge

# Lists that merge item by item, and the key that identifies an item. Other lists replace.
MERGE_KEYS = {"env": "name", "volumes": "mountPath"}

# For a section with alternatives: the field that chooses, and the fields that go with a choice.
ALTERNATIVES = {
    "data": (
        "format",
        {
            "sources",
            "train",
            "validation",
            "test",
            "blendFile",
            "textField",
            "chatTemplate",
            "chatTemplateArguments",
        },
    ),
    "peft": ("method", {"rank", "alpha", "dropout", "targets"}),
    "initFrom": ("huggingface", {"revision"}),
    "data.tokenizer": ("type", {"path", "lowercase", "documentStart", "documentEnd"}),
    "model.rope.scaling": ("type", {"factor", "originalContext", "mscale"}),
    "training": ("precision", {"fp8", "lossScale"}),
    "schedule": ("type", {"cooldownSteps"}),
    "training.recompute": ("granularity", {"modules", "method", "layers"}),
}
# Sections that a 0 in one field turns off as a whole.
SWITCHES = {"model.moe": "experts", "model.mla": "kvRank", "model.mtp": "layers"}
# For a section with several ways to say one thing: the fields that choose each way, and all that go with it.
NEW_CLAIM_FIELDS = {"size", "storageClassName", "accessMode"}
EXCLUSIVE_FIELDS = {
    "storage": [({"claimName"}, {"claimName"}), (NEW_CLAIM_FIELDS, NEW_CLAIM_FIELDS)],
    "training": [({"steps"}, {"steps"}), ({"epochs"}, {"epochs"}), ({"tokens"}, {"tokens"})],
    "initFrom": [
        ({"huggingface"}, {"huggingface", "revision"}),
        ({"checkpoint"}, {"checkpoint", "step", "load"}),
        ({"recipe"}, {"recipe"}),
    ],
}


def merge(base: Json, override: Json, path: str = "") -> Json:
    """Lays `override` over `base`. Values of a wrong type pass through, for the schema to refuse."""
    override = _without_nulls(override)
    outdated = _outdated_fields(base, override, path) | _excluded_fields(override, path)
    merged = {key: value for key, value in base.items() if key not in outdated}
    for key, value in override.items():
        merged[key] = _merge_value(merged.get(key), value, f"{path}.{key}".lstrip("."))
    return merged


def _merge_value(base: Any, override: Any, path: str) -> Any:
    if isinstance(override, dict):
        base = base if isinstance(base, dict) else {}
        if path == "podTemplate":
            return strategic_merge(base, override, keep_directives=True)
        return merge(base, override, path)
    if not is_list_of_maps(override):
        return override
    items = list(map(_without_nulls, override))
    if (key := MERGE_KEYS.get(path)) and is_list_of_maps(base):
        overridden = {repr(item.get(key)) for item in items}
        return [item for item in base if repr(item.get(key)) not in overridden] + items
    return items


def _without_nulls(values: Json) -> Json:
    """As kubectl and the API server leave them."""
    return {key: value for key, value in values.items() if value is not None}


def _outdated_fields(base: Json, override: Json, path: str) -> set[str]:
    """What belonged to an alternative that the override turns away from."""
    if path == "resources" and override.get("device") == "cpu" != base.get("device", "cpu"):
        return {"resourceName"}
    if path in SWITCHES and override.get(SWITCHES[path]) == 0:
        return set(base)
    if path in ALTERNATIVES:
        chooser, dependents = ALTERNATIVES[path]
        if chooser in override and override[chooser] != base.get(chooser):
            return dependents
    return set()


def _excluded_fields(override: Json, path: str) -> set[str]:
    """What belonged to the other ways."""
    ways = EXCLUSIVE_FIELDS.get(path, [])
    chosen = [way for way in ways if any(override.get(name) for name in way[0])]
    return {name for way in ways if chosen and way != chosen[0] for name in way[1]}
