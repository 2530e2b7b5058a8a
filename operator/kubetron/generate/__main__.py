"""Writes the generated files. Run it from the repository's root."""

import json
from pathlib import Path

from kubetron.generate.crds import profile_definition, recipe_definition
from kubetron.generate.json_schema import editor_schema
from kubetron.generate.reference import field_reference
from kubetron.recipe import yaml_io

NOTICE = "# Generated from the schema by `make generate`.\n"
CRD_FOLDERS = ("crds", "helm/kubetron/files/crds")  # a chart cannot reach outside its own folder


def generated_files() -> dict[Path, str]:
    """The text of each generated file, by its path."""
    files = {
        Path("docs/reference.md"): field_reference(),
        Path("schema/kubetron.json"): json.dumps(editor_schema(), indent=2) + "\n",
    }
    for definition in (recipe_definition(), profile_definition()):
        name = f"{definition['spec']['names']['plural']}.yaml"
        files |= {Path(folder, name): NOTICE + yaml_io.dump_all([definition]) for folder in CRD_FOLDERS}
    return files


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
