# shellcheck shell=bash
# The driver for machines with a Docker engine.

KIND_NAME=kubetron-$KUBETRON_CLUSTER
KIND_CONTROL_PLANE=$KIND_NAME-control-plane

kind_node() {
  echo "- role: $1"
  echo "  extraMounts: [{hostPath: \"$STATE/volumes\", containerPath: \"$STATE/volumes\"}]"
}

kind_config() {
  local i
  printf 'apiVersion: kind.x-k8s.io/v1alpha4\nkind: Cluster\nnodes:\n'
  kind_node control-plane
  for ((i = 0; i < $1; i++)); do kind_node worker; done
}

driver::prepare() { "$ROOT/hack/setup.sh" tools; }

driver::start() {
  kind_config "$1" >"$STATE/kind.yaml"
  kind create cluster --name "$KIND_NAME" --config "$STATE/kind.yaml" --kubeconfig "$KUBECONFIG" --wait 3m
  # kind's default class would take every claim, and cannot serve one from several nodes.
  kubectl delete storageclass standard >/dev/null
  kubectl --namespace kube-system rollout status deployment/coredns --timeout 3m >/dev/null
  write_resolv_conf "$(kubectl --namespace kube-system get service kube-dns --output 'jsonpath={.spec.clusterIP}')"
  cp "$KUBECONFIG" "$STATE/kubeconfig-inside"
  kubectl --kubeconfig "$STATE/kubeconfig-inside" config set-cluster "kind-$KIND_NAME" \
    --server https://127.0.0.1:6443 >/dev/null
}

control_plane_state() { docker container inspect --format "{{.State.$1}}" "$KIND_CONTROL_PLANE" 2>/dev/null; }

driver::running() { [[ -f $STATE/driver && $(control_plane_state Running) == true ]]; }

# It takes root, and an engine that runs on this kernel, which Docker Desktop's does not.
can_enter_control_plane() {
  { ((EUID == 0)) || sudo --non-interactive true 2>/dev/null; } &&
    grep -qs "$(docker container inspect --format '{{.Id}}' "$KIND_CONTROL_PLANE")" \
      "/proc/$(control_plane_state Pid)/cgroup"
}

driver::run() {
  case $1 in
    kubectl | helm) exec "$@" ;; # these need only the API server, whose port kind publishes
  esac
  if can_enter_control_plane; then
    export KUBECONFIG=$STATE/kubeconfig-inside
    enter_network "$(control_plane_state Pid)" "$@"
  fi
  say "only the API server is in reach: pod addresses and cluster DNS need a local engine and 'sudo -v' first"
  exec "$@"
}

driver::stop() {
  # Pods wrote these files as another user, so only a node can remove them.
  if driver::running; then docker exec "$KIND_CONTROL_PLANE" find "$STATE/volumes" -mindepth 1 -delete || true; fi
  kind delete cluster --name "$KIND_NAME" --kubeconfig "$KUBECONFIG"
}

driver::python_image() { echo python:3.12-slim; }

# driver::build NAME DOCKERFILE FLAG...
driver::build() { docker build --quiet --tag "localhost/$1:dev" --file "$2" "${@:3}" . >/dev/null; }

driver::load() {
  local name
  for name; do kind load docker-image --name "$KIND_NAME" "localhost/$name:dev"; done
}
