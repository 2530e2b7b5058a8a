#!/usr/bin/env bash
# Runs a command in a fresh cluster whose nodes hold both images, and removes the cluster afterwards.
#
#   with-cluster.sh [--nodes N] CMD...   the default is nine nodes, of which the tests may break six
#
# KUBETRON_CONTROLLERS=1 first installs the released JobSet, Kubeflow and Kueue controllers.
# KUBETRON_CONTROLLER_BINARIES first starts those that are built in that folder.
source "$(dirname "$0")/lib.sh"

nodes=9
if [[ ${1:-} == --nodes && ${2:-} ]]; then nodes=$2 && shift 2; fi
(($#)) || { usage >&2 && exit 2; }

# One name for each checkout and size: those do not collide, and a run that was killed is cleared by the next.
KUBETRON_CLUSTER=test-$(fingerprint - <<<"$ROOT" | cut -c-6)-$nodes
export KUBETRON_CLUSTER
cluster=$ROOT/hack/cluster.sh

# The servers and kubectl then spend memory, of which they use little, rather than time on collecting garbage.
export GOGC=${GOGC:-300}

trap '"$cluster" down' EXIT
"$cluster" down
"$cluster" images
"$cluster" up "$nodes"
"$cluster" load
if [[ ${KUBETRON_CONTROLLERS:-} == 1 ]]; then "$ROOT/hack/install-controllers.sh"; fi
if [[ ${KUBETRON_CONTROLLER_BINARIES:-} ]]; then "$cluster" controllers; fi
"$cluster" run "$@"
