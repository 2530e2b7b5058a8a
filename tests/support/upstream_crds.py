"""The fixture that installs add-ons' CRDs."""

import os
from functools import partial
from pathlib import Path

import pytest

from kubetron.recipe import yaml_io
from tests.support import api, markers
from tests.support.cluster import kubectl
from tests.support.waiting import wait_for

# Only a run that asks for one of these gets it, so they may come while other tests run, and they stay.
# With a JobSet, say, other runs would choose a kind that nothing then starts.
HARMLESS_CRDS = {"computedomain", "kai", "volcano"}


@pytest.fixture(scope="module")
def upstream_crds(chart):
    """A function that installs folders of KUBETRON_UPSTREAM_CRDS, without their controllers."""
    to_delete, installed = [], set()

    def install(*folders):
        if not set(folders) <= HARMLESS_CRDS:
            markers.require(markers.exclusive)
        for folder in sorted(set(folders) - installed):
            root = os.environ.get("KUBETRON_UPSTREAM_CRDS")
            if not (paths := sorted(Path(root, folder).glob("*.yaml")) if root else []):
                pytest.skip(f"KUBETRON_UPSTREAM_CRDS has no folder {folder}")
            for path in paths:
                (definition,) = yaml_io.load_all(path.read_bytes())
                if not api.exists("customresourcedefinitions", name := definition["metadata"]["name"]):
                    to_delete.extend([] if folder in HARMLESS_CRDS else [name])
                    kubectl("apply", "--server-side", "-f", path)
                # Not `kubectl wait`, which fails on a CRD that has no conditions yet.
                wait_for(partial(api.is_served, definition))
            installed.add(folder)

    yield install
    for name in to_delete:
        kubectl("delete", "crd", name, "--ignore-not-found")
