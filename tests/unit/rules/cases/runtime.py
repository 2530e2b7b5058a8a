from tests.support.recipes import tiny

SOURCE = {"kind": "PersistentVolumeClaim", "name": "runs", "namespace": "other"}
CLONE = {"name": "copy", "ephemeral": {"volumeClaimTemplate": {"spec": {"dataSourceRef": SOURCE}}}}

CASES = [
    (tiny(checkpoint={"copyTo": "/backup"}), "spec.checkpoint.copyTo: it is not the URL of a folder"),
    (
        tiny(checkpoint={"copyTo": "s3://runs/a"}, initFrom={"checkpoint": "s3://runs/a/"}),
        "spec.checkpoint.copyTo: it is the copy that initFrom.checkpoint names",
    ),
    (tiny(volumes=[{"claimName": "a", "mountPath": "/runs/team"}]), "spec.volumes: Kubetron uses /runs/team"),
    (
        tiny(podTemplate={"spec": {"volumes": [{"name": "storage", "emptyDir": {}}]}}),
        "spec.podTemplate.spec.volumes: storage is Kubetron's",
    ),
    (
        tiny(
            podTemplate={
                "spec": {"containers": [{"name": "trainer", "env": [{"name": "KUBETRON_NODE_RANK"}]}]}
            }
        ),
        "spec.podTemplate.spec.containers: KUBETRON_NODE_RANK is Kubetron's",
    ),
    (tiny(storage={"claimName": "runs", "size": "1Gi"}), "spec.storage.size: it is for a new claim"),
    *(
        (tiny(storage={"path": path}), "spec.storage.path: ")
        for path in ("../x", "/x", "a/../..", ".", "a\0")
    ),
    (tiny(storage={"path": "team/" + "x" * 256}), "spec.storage.path: it is too long"),
    (
        tiny(volumes=[{"claimName": "a", "mountPath": "//x/../runs"}]),
        "spec.volumes: Kubetron uses /runs itself",
    ),
    (
        tiny(podTemplate={"metadata": {"namespace": "other"}}),
        "spec.podTemplate.metadata.namespace: a run uses",
    ),
    (tiny(podTemplate={"spec": {"volumes": [CLONE]}}), "spec.podTemplate.spec.volumes[0].ephemeral."),
    (
        tiny(podTemplate={"metadata": {"annotations": {"kubetron.dev/node": "n1"}}}),
        "spec.podTemplate.metadata.annotations: kubetron.dev/node is Kubetron's",
    ),
    (tiny(storage={"accessMode": "ReadWriteOnce"}, resources={"nodes": 2}), "spec.storage.accessMode: "),
    (tiny(env=[{"name": "RANK", "value": "0"}]), "spec.env: RANK is set by Kubetron"),
    (tiny(env=[{"name": "A"}, {"name": "A"}]), "spec.env: A is set 2 times"),
    (tiny(env=[{"name": "A", "value": "", "valueFrom": {}}]), "spec.env: A has both"),
    (tiny(env=[{"name": "A", "value": "\0"}]), "spec.env: A holds a null"),
    (tiny(env=[{"name": "A_TOKEN", "value": "made-up", "valueFrom": {}}]), "spec.env: A_TOKEN has both"),
    (tiny(volumes=[{"claimName": "a", "mountPath": "/runs/"}]), "spec.volumes: Kubetron uses /runs itself"),
    (tiny(podTemplate={"nodeSelector": {}}), "spec.podTemplate.nodeSelector: a pod template has only"),
    (tiny(podTemplate={"spec": {"restartPolicy": "Always"}}), "spec.podTemplate.spec.restartPolicy: "),
    (
        tiny(podTemplate={"spec": {"containers": [{"name": "main"}]}}),
        "spec.podTemplate.spec.containers: 'main'",
    ),
]
