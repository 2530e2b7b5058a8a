#!/usr/bin/env bash
# Installs the released JobSet, Kubeflow and Kueue controllers into the cluster that KUBETRON_CLUSTER names.
# Its nodes pull their images, so it has to be a kind cluster.
source "$(dirname "$0")/lib.sh"

JOBSET=v0.11.0
TRAINING_OPERATOR=v1.9.4
KUEUE=v0.19.2

kube() { "$ROOT/hack/cluster.sh" run kubectl "$@"; }

# install_controller NAMESPACE APPLY_FLAG...
install_controller() {
  kube apply --server-side "${@:2}"
  kube --namespace "$1" wait deployment --all --for condition=Available --timeout 5m
}

install_controller jobset-system \
  --filename "https://github.com/kubernetes-sigs/jobset/releases/download/$JOBSET/manifests.yaml"
install_controller kubeflow \
  --kustomize "https://github.com/kubeflow/trainer//manifests/overlays/standalone?ref=$TRAINING_OPERATOR"
# Last, so that it finds the CRDs of the other two when it starts.
install_controller kueue-system \
  --filename "https://github.com/kubernetes-sigs/kueue/releases/download/$KUEUE/manifests.yaml"

# Kueue's webhook sees every Job, and can refuse connections for a moment after its pod is ready.
await 120 "Kueue's webhook" kube create job probe --image none --dry-run=server
