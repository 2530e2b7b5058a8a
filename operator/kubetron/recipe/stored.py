"""The resolved recipe that a run keeps in its folder."""

from pathlib import Path

import yaml

from kubetron.recipe import yaml_io
from kubetron.recipe.section import Json

RECIPE_FILE = "recipe.yaml"


def spec_in(run_folder: Path) -> Json:
    """Raises OSError, or ValueError if the file is not a recipe."""
    path = run_folder / RECIPE_FILE
    return spec_of(path.read_bytes(), str(path))


def spec_of(source: str | bytes, origin: str = RECIPE_FILE) -> Json:
    try:
        (resource,) = yaml_io.load_all(source)
        return dict(resource["spec"])
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise ValueError(f"{origin} is not a recipe") from error
