"""Write the requirements.txt and constraints.txt that add Kubetron's dependencies to this Python.

The Dockerfiles install those before they copy any source, so editing the code rebuilds one thin layer.
Usage, from the repository root: requirements.py OUTPUT_FOLDER [EXTRA...]
"""

import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

# A base image builds these against its own CUDA. pip must fail rather than replace one.
BUILT_FOR_THE_BASE = {"torch", "transformer-engine", "triton"}


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def requirements(extras: list[str]) -> list[str]:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    return [*project["dependencies"], *optional]


def constraints() -> list[str]:
    """Our pins for what the base lacks. What it has stays, unless a requirement needs a later version."""
    installed = {normalized(package.name) for package in metadata.distributions()}
    pins = [line for line in Path("constraints.txt").read_text().splitlines() if not line.startswith("#")]
    return [
        *(pin for pin in pins if normalized(pin.partition("==")[0]) not in installed),
        *(f"{name}=={metadata.version(name)}" for name in sorted(BUILT_FOR_THE_BASE & installed)),
    ]


def main(output: str, *extras: str) -> None:
    folder = Path(output)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "requirements.txt").write_text("\n".join(requirements(list(extras))) + "\n")
    (folder / "constraints.txt").write_text("\n".join(constraints()) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
