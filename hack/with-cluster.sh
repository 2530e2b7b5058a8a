#!/usr/bin/env bash
# Runs a command in a fresh cluster of seven nodes that hold both images, and removes the cluster afterwards.
#
#   with-cluster.sh CMD...
#
# KUBETRON_CONTROLLERS=1 first installs the released JobSet, Kubeflow and Kueue controllers.
source "$(dirname "$0")/lib.sh"

(($#)) || { usage >&2 && exit 2; }

# One name for each checkout: two checkouts do not collide, and a run that was killed is cleared by the next.
KUBETRON_CLUSTER=test-$(fingerprint - <<<"$ROOT" | cut -c-6)
export KUBETRON_CLUSTER
cluster=$ROOT/hack/cluster.sh

trap '"$cluster" down' EXIT
"$cluster" down
"$cluster" images
"$cluster" up 7
"$cluster" load
if [[ ${KUBETRON_CONTROLLERS:-} == 1 ]]; then "$ROOT/hack/install-controllers.sh"; fi
"$cluster" run "$@"
