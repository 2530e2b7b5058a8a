"""What the pod says to meshes and autoscalers, and which user it runs as."""

import asyncio

import pytest

from kubetron.controller.kube.cache import Cache
from kubetron.controller.launches import LaunchStore
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.render import render
from tests.support.recipes import launch_of, tiny

IDS = {"runAsUser", "runAsGroup", "fsGroup"}
DELETE = {"$patch": "delete"}


def launch_with(template=None):
    return launch_of(tiny(scheduling={"backend": "job"}) | {"podTemplate": template or {}})


def pod_with(template=None):
    return render(launch_with(template))[-1]["spec"]["template"]


def test_a_pod_opts_out_of_meshes_and_evictions_unless_the_pod_template_says_otherwise():
    annotations = {"karpenter.sh/do-not-disrupt": DELETE, "linkerd.io/inject": "enabled"}
    edited, usual = pod_with({"metadata": {"annotations": annotations}})["metadata"], pod_with()["metadata"]
    assert usual["labels"]["sidecar.istio.io/inject"] == "false"
    assert usual["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert usual["annotations"].items() ^ edited["annotations"].items() == {
        ("karpenter.sh/do-not-disrupt", "true"),
        ("linkerd.io/inject", "disabled"),
        ("linkerd.io/inject", "enabled"),
    }


@pytest.mark.parametrize(
    ("served", "ids"), [("", IDS), ("/apis/security.openshift.io/v1/securitycontextconstraints", set())]
)
def test_openshift_chooses_the_user(served, ids):
    class Discovery:
        async def serves(self, kind):
            return f"{kind.group_path}/{kind.plural}" == served

    job = asyncio.run(LaunchStore(Discovery(), Cache()).render(launch_with(), PlacerContext()))[-1]
    context = job["spec"]["template"]["spec"]["securityContext"]
    assert (context.keys() & IDS, context["runAsNonRoot"]) == (ids, True)


def test_a_null_is_warned_of_and_its_advice_removes_the_field():
    def ids_set_to(value):
        return {"metadata": {"creationTimestamp": None}, "spec": {"securityContext": {"runAsUser": value}}}

    (warning,) = launch_with(ids_set_to(None)).warnings
    assert warning.startswith("spec.podTemplate.spec.securityContext.runAsUser: a null has no effect")
    assert "runAsUser" not in pod_with(ids_set_to(DELETE))["spec"]["securityContext"]
