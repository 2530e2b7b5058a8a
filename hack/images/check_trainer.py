"""Import the whole trainer as a worker would, so that a base which cannot train fails the image's build.

Usage: check_trainer.py RELEASE, the release of Transformer Engine that a base with one must have, or "any".
It needs no GPU, but Transformer Engine links to the driver, so a stub of that must be on the path.
"""

import pkgutil
import sys
from importlib import import_module, metadata
from importlib.util import find_spec

import kubetron_trainer
from kubetron_trainer.device import hide_libraries
from kubetron_trainer.worker import SLOW_IMPORTS

# These act when they are imported.
LEFT_OUT = ("__main__", "preload")


def check_transformer_engine(release: str) -> None:
    """Megatron would take a failed import for its absence, and the run would use the torch kernels."""
    found = metadata.version("transformer-engine")
    if release != "any" and not found.startswith(f"{release}."):
        sys.exit(
            f"the base has Transformer Engine {found}, and Kubetron is tested with {release}; "
            "use the default base, or build with --build-arg TRANSFORMER_ENGINE=any"
        )
    import_module("torch")  # first, as in a worker: it loads the libraries that both link to
    import_module("transformer_engine.pytorch")


def main(release: str) -> None:
    hide_libraries()
    if find_spec("transformer_engine"):
        check_transformer_engine(release)
    modules = (
        module.name for module in pkgutil.walk_packages(kubetron_trainer.__path__, "kubetron_trainer.")
    )
    own = [name for name in modules if not any(part in name for part in LEFT_OUT)]
    optional = [name for name in ("deep_ep",) if find_spec(name)]
    for name in (*optional, *SLOW_IMPORTS, *own, "pydoc_data.topics"):  # the last is the examples' text
        import_module(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
