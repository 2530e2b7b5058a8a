"""An API server that has a few claims, classes and Jobs."""

from kubetron.controller.kube.client import ApiError
from kubetron.manifests import names
from tests.unit.controller.runs import START


def claim(name, *modes, size="10Gi", phase="Bound", **spec):
    return {
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "namespace": "team", "uid": name, "labels": names.MANAGED_BY},
        "spec": {"accessModes": [*modes], "volumeName": "v", "resources": {"requests": {"storage": size}}}
        | spec,
        "status": {"phase": phase, "capacity": {"storage": size}},
    }


def storage_class(name, **fields):
    return {"kind": "StorageClass", "metadata": {"name": name}, **fields}


class ClaimsApi:
    def __init__(self, *objects):
        self.objects = {(body["kind"], body["metadata"]["name"]): body for body in objects}
        self.reads, self.patches, self.admitted = 0, [], {}

    async def get(self, kind, namespace, name):
        self.reads += 1
        return self.objects.get((kind.name, name))

    async def list(self, kind, namespace=None, **selectors):
        for (kind_name, _), body in self.objects.items():
            if kind_name == kind.name:
                yield body

    async def serves(self, kind):
        return False

    async def create(self, body, dry_run=False):
        if dry_run:
            if (name := body["spec"].get("serviceAccountName")) and (
                "ServiceAccount",
                name,
            ) not in self.objects:
                raise ApiError(403, f'error looking up service account: serviceaccount "{name}" not found')
            return body | {"spec": body["spec"] | self.admitted}
        body["metadata"] |= {"uid": "made", "creationTimestamp": START.isoformat()}
        self.objects[body["kind"], body["metadata"]["name"]] = body
        return body

    async def patch(self, kind, namespace, name, patch):
        self.patches.append(patch["spec"]["resources"]["requests"]["storage"])
        self.objects[kind.name, name]["spec"] |= patch["spec"]

    async def delete(self, kind, namespace, name, uid):
        del self.objects[kind.name, name]
