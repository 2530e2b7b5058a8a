# shellcheck shell=bash
# Shared storage: a pool of PersistentVolumes with no storage class, each a folder that has the same path on
# this machine and on every node. A volume serves one claim and keeps its files until the cluster is removed.

VOLUME_COUNT=100

volume_manifests() {
  local folder
  for folder in "$STATE"/volumes/*; do
    cat <<END
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: ${folder##*/}}
spec:
  capacity: {storage: 1Ti}
  accessModes: [ReadWriteOnce, ReadWriteMany]
  hostPath: {path: "$folder", type: Directory}
END
  done
}

create_volumes() {
  local i
  # The kubelet applies no fsGroup to a hostPath, so the folder itself must admit any user.
  for i in $(seq --equal-width "$VOLUME_COUNT"); do mkdir --mode 777 "$STATE/volumes/shared-$i"; done
  volume_manifests | kube create --filename - >/dev/null
  # A claim that arrives before any volume is available waits 15 s for the binder's next pass.
  kube wait persistentvolume/shared-001 --for 'jsonpath={.status.phase}=Available' --timeout 60s >/dev/null
}
