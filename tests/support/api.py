"""Reads and writes the test cluster's objects as plain JSON, through one client in this process.

A test uses it to look and to wait. What a user would type goes through kubectl.
"""

import json
import os
from functools import cache
from http import HTTPStatus

from kubernetes import client, config
from kubernetes.dynamic import DynamicClient

TIMEOUT_SECONDS = 120
CORE = "configmaps events namespaces nodes persistentvolumeclaims persistentvolumes pods secrets services"
API_VERSIONS = dict.fromkeys([*CORE.split(), "limitranges", "resourcequotas"], "v1") | {
    "customresourcedefinitions": "apiextensions.k8s.io/v1",
    "computedomains": "resource.nvidia.com/v1beta1",
    "deviceclasses": "resource.k8s.io/v1",
    "jobs": "batch/v1",
    "jobsets": "jobset.x-k8s.io/v1alpha2",
    "leases": "coordination.k8s.io/v1",
    "networkpolicies": "networking.k8s.io/v1",
    "podtemplates": "v1",
    "provisioningrequests": "autoscaling.x-k8s.io/v1",
    "resourceclaims": "resource.k8s.io/v1",
    "pytorchjobs": "kubeflow.org/v1",
    "trainingprofiles": "kubetron.dev/v1alpha1",
    "trainingrecipes": "kubetron.dev/v1alpha1",
    "trainingruntimes": "trainer.kubeflow.org/v1alpha1",
    "trainjobs": "trainer.kubeflow.org/v1alpha1",
    "workloads": "kueue.x-k8s.io/v1beta2",
}


def require_test_cluster():
    """The tests delete and break things across a cluster, so they never take whichever is current."""
    assert "KUBETRON_CLUSTER" in os.environ, (
        "run this with `make test-cluster`, or inside `hack/cluster.sh run`"
    )


@cache
def _client():
    require_test_cluster()
    # With no discovery, which would miss the CRDs that a test installs.
    return DynamicClient(config.new_client_from_config(), discoverer=lambda *_: None)


def _path(resource, name=None, namespace=None):
    version = API_VERSIONS[resource]
    parts = ["apis" if "/" in version else "api", version, namespace and f"namespaces/{namespace}"]
    return "/".join(filter(None, [*parts, resource, name]))


def request(method, path, body=None, timeout=TIMEOUT_SECONDS, **options):
    """The bytes of the answer. The options are those of `DynamicClient.request`."""
    return _client().request(method, path, body, serialize=False, _request_timeout=timeout, **options).data


def get(resource, name, namespace=None):
    return json.loads(request("GET", _path(resource, name, namespace)))


def list_all(resource, namespace=None, labels=None, fields=None):
    answer = request("GET", _path(resource, None, namespace), label_selector=labels, field_selector=fields)
    return json.loads(answer)["items"]


def exists(resource, name=None, namespace=None):
    """Whether there is such an object, or with no name such a resource."""
    return _is_found("GET", _path(resource, name, namespace))


def is_served(definition):
    """Whether the API server answers for the kind of that CustomResourceDefinition."""
    spec = definition["spec"]
    version = next(version["name"] for version in spec["versions"] if version["served"])
    return _is_found("GET", f"apis/{spec['group']}/{version}/{spec['names']['plural']}")


def apply(resource, body, namespace=None):
    """On the server's side, so two tests may apply one object at once."""
    path, kind = _path(resource, body["metadata"]["name"], namespace), "application/apply-patch+yaml"
    request("PATCH", path, body, content_type=kind, field_manager="tests", force_conflicts=True)


def patch(resource, name, changes, namespace=None):
    request("PATCH", _path(resource, name, namespace), changes, content_type="application/merge-patch+json")


def delete(resource, name=None, namespace=None):
    """The object, or with no name all of them. It does not wait, and what is gone already is no error."""
    _is_found("DELETE", _path(resource, name, namespace))


def _is_found(method, path):
    try:
        request(method, path)
    except client.ApiException as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return False
    return True
