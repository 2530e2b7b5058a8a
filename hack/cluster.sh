#!/usr/bin/env bash
# A Kubernetes cluster on this machine: kind where a Docker engine runs, else kubelets in private namespaces.
#
#   cluster.sh images       build localhost/kubetron-operator:dev and localhost/kubetron-trainer:dev
#   cluster.sh up [N]       start a cluster of N nodes (default 2; 0 is a control plane alone)
#   cluster.sh load         put the two images on its nodes
#   cluster.sh reload       `images`, then `load`
#   cluster.sh controllers  start the add-on controllers that are in the folder KUBETRON_CONTROLLER_BINARIES
#   cluster.sh run CMD...   run a command where the API server, pod addresses and cluster DNS can be reached
#   cluster.sh status       succeed if the cluster is running
#   cluster.sh down         remove it, with its volumes
#
#   cluster.sh kubelet NODE off|on   stop a node's kubelet, while its containers live on; or start it
#   cluster.sh network NODE off|on   cut a node off from the others and from the control plane; or mend that
#   cluster.sh power NODE off|on     end all that runs on a node, without a word to its peers; or boot it
#   cluster.sh signal NAMESPACE POD RANK SIGNAL   signal a trainer's worker, and print the Unix time
#
# KUBETRON_CLUSTER names the cluster (default: dev). Clusters of different names run side by side.
# KUBETRON_DRIVER chooses `kind` or `namespaces` for a new one.
# KUBETRON_WITHOUT_CONTROLLER names one of Kubernetes' controllers that a new one does not run.
source "$(dirname "$0")/lib.sh"

export KUBETRON_CLUSTER=${KUBETRON_CLUSTER:-dev}
[[ $KUBETRON_CLUSTER =~ ^[a-z0-9][a-z0-9-]{0,29}$ ]] ||
  die "KUBETRON_CLUSTER must be at most 30 lower-case letters, digits and hyphens"

STATE=$KUBETRON_CACHE/clusters/$KUBETRON_CLUSTER
export KUBECONFIG=$STATE/kubeconfig KUBECACHEDIR=$STATE/kubectl-cache
IMAGES=(kubetron-operator kubetron-trainer)
API_QPS=1000 # of the controllers and the scheduler, which by default make and bind 20 pods a second
# For tests that make a thousand Node objects: these two would have each of them patched again.
CONTROLLERS="*,-ttl${KUBETRON_WITHOUT_CONTROLLER:+,-$KUBETRON_WITHOUT_CONTROLLER}"
DISABLED_ADMISSION=TaintNodesByCondition

choose_driver() {
  if [[ -f $STATE/driver ]]; then
    cat "$STATE/driver"
  elif [[ ${KUBETRON_DRIVER:-} ]]; then
    echo "$KUBETRON_DRIVER"
  elif timeout 20 docker info &>/dev/null; then
    echo kind
  else
    echo namespaces
  fi
}

# A driver defines driver::prepare, start, running, run, stop, python_image, build, load and start_controllers.
DRIVER=$(choose_driver)
case $DRIVER in
  kind) source "$ROOT/hack/cluster/kind.sh" ;;
  namespaces) source "$ROOT/hack/cluster/namespaces.sh" ;;
  *) die "KUBETRON_DRIVER must be kind or namespaces, not '$DRIVER'" ;;
esac
source "$ROOT/hack/cluster/faults.sh"
source "$ROOT/hack/cluster/gpus.sh"
source "$ROOT/hack/cluster/network.sh"
source "$ROOT/hack/cluster/volumes.sh"

kube() { (driver::run kubectl "$@"); }

worker_nodes() { kube get nodes --selector '!node-role.kubernetes.io/control-plane' --output name; }

require_running() {
  driver::running || die "the cluster '$KUBETRON_CLUSTER' is not running; start it with: $0 up"
}

build_images() {
  local python operator
  python=$(driver::python_image)
  driver::build kubetron-operator operator/Dockerfile --build-arg "BASE_IMAGE=$python" &
  operator=$!
  trap wait EXIT # a failure must not release the lock while that build goes on
  driver::build kubetron-torch-cpu hack/images/torch-cpu.Dockerfile --build-arg "BASE_IMAGE=$python" \
    --build-arg "TRITON=$(grep -o '^triton==[^ ]*' constraints.txt)"
  driver::build kubetron-trainer trainer_image/Dockerfile --build-arg BASE_IMAGE=localhost/kubetron-torch-cpu:dev
  wait "$operator"
}

images() {
  driver::prepare
  say "building the images (some minutes the first time)"
  cd "$ROOT"
  locked "$KUBETRON_CACHE/images.lock" build_images
}

load() {
  require_running
  say "loading the images"
  locked "$KUBETRON_CACHE/images.lock" driver::load "${IMAGES[@]}"
}

reload() {
  require_running
  images
  load
}

up() {
  local nodes=${1:-2}
  [[ $nodes =~ ^[0-9]$ ]] || die "the number of nodes must be 0 to 9, not '$nodes'"
  ! driver::running || die "the cluster '$KUBETRON_CLUSTER' is already running"
  down
  driver::prepare
  say "starting the cluster '$KUBETRON_CLUSTER' ($DRIVER, $nodes nodes)"
  mkdir -p "$STATE/volumes"
  echo "$DRIVER" >"$STATE/driver"
  trap 'driver::stop; say "the cluster did not start; any logs are under $STATE until the next up or down"' EXIT
  driver::start "$nodes"
  create_volumes
  advertise_gpus
  label_nodes
  trap - EXIT
  say "the cluster is up after $SECONDS s"
}

controllers() {
  require_running
  [[ -d ${KUBETRON_CONTROLLER_BINARIES:-} && -d ${KUBETRON_UPSTREAM_CRDS:-} ]] ||
    die "set KUBETRON_CONTROLLER_BINARIES and KUBETRON_UPSTREAM_CRDS to the folders of the controllers and their CRDs"
  KUBETRON_CONTROLLER_BINARIES=$(realpath "$KUBETRON_CONTROLLER_BINARIES")
  driver::start_controllers
}

run() {
  (($#)) || die "run needs a command"
  require_running
  driver::run "$@"
}

status() { driver::running; }

down() {
  [[ -d $STATE ]] || return 0
  driver::stop
  rm -rf --one-file-system "$STATE"
}

case ${1:-} in
  images | up | load | reload | controllers | run | status | down | signal) "$@" ;;
  kubelet | network | power) switch "$@" ;;
  help | -h | --help) usage ;;
  *) usage >&2 && exit 2 ;;
esac
