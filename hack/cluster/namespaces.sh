# shellcheck shell=bash
# The driver for machines with no Docker engine: the real Kubernetes servers, each machine of the cluster in
# namespaces of its own. Nothing is attached to this machine's network, and no pod has a way out.

NETWORK=10.200.0.0/14 # hosts are 10.200.0.x
POD_NETWORK=10.201.0.0/16 # a /24 for each node
SERVICE_NETWORK=10.202.0.0/16
API_SERVICE_IP=10.202.0.1
CONTROL_PLANE_IP=10.200.0.1

source "$ROOT/hack/cluster/namespaces/cgroups.sh"
source "$ROOT/hack/cluster/namespaces/hosts.sh"
source "$ROOT/hack/cluster/namespaces/pki.sh"
source "$ROOT/hack/cluster/namespaces/control-plane.sh"
source "$ROOT/hack/cluster/namespaces/nodes.sh"
source "$ROOT/hack/cluster/namespaces/faults.sh"
source "$ROOT/hack/cluster/namespaces/controllers.sh"
source "$ROOT/hack/cluster/namespaces/build.sh"
source "$ROOT/hack/cluster/namespaces/store.sh"
source "$ROOT/hack/cluster/namespaces/prerequisites.sh"

driver::prepare() {
  check_machine
  locked "$KUBETRON_CACHE/packages.lock" install_debian_packages
  "$ROOT/hack/setup.sh" tools kubernetes
}

driver::start() {
  local i
  create_cgroups
  write_resolv_conf "$CONTROL_PLANE_IP"
  if (($1)); then locked "$KUBETRON_CACHE/images.lock" stock_nodes "$1"; fi
  start_control_plane
  for ((i = 1; i <= $1; i++)); do start_node "$i"; done
  for ((i = 1; i <= $1; i++)); do await_node "$i"; done
}

driver::running() { host_running control-plane; }

driver::run() { enter_network "$(host_pid control-plane)" "$@"; }

driver::stop() {
  local host
  for host in "$STATE"/hosts/*; do stop_host "${host##*/}"; done
  remove_cgroups
}

driver::python_image() {
  prepare_builds >&2
  build_python_image >&2
  echo localhost/kubetron-python:dev
}

driver::build() { build_image "$@"; }

driver::load() {
  local node name
  for name; do
    export_image "$name"
    for node in "$STATE"/hosts/node*; do import_image "${node##*/}" "$name"; done
  done
}
