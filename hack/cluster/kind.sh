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
  printf 'apiVersion: kind.x-k8s.io/v1alpha4\nkind: Cluster\n'
  cat <<END
networking: {podSubnet: 10.128.0.0/12} # a /24 for each of a thousand Node objects
kubeadmConfigPatches:
- |
  kind: ClusterConfiguration
  apiServer:
    extraArgs: {disable-admission-plugins: $DISABLED_ADMISSION}
  controllerManager:
    extraArgs:
      controllers: "$CONTROLLERS,bootstrapsigner,tokencleaner"
      kube-api-qps: "$API_QPS"
      kube-api-burst: "$API_QPS"
  scheduler:
    extraArgs: {kube-api-qps: "$API_QPS", kube-api-burst: "$API_QPS"}
nodes:
END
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

driver::start_controllers() { die "kind runs no controller from a binary; use hack/install-controllers.sh"; }

driver::has_node() { [[ $1 == "$KIND_NAME"-worker* ]] && docker container inspect "$1" &>/dev/null; }

driver::kubelet() { docker exec "$1" systemctl "$([[ $2 == on ]] && echo start || echo stop)" kubelet; }

driver::network() {
  if [[ $2 == on ]]; then
    docker exec "$1" nft 'add table inet cut; delete table inet cut'
  else
    docker exec "$1" nft 'add table inet cut
      add chain inet cut inward { type filter hook prerouting priority -400; }
      add chain inet cut outward { type filter hook postrouting priority 400; }
      add rule inet cut inward iifname eth0 drop
      add rule inet cut outward oifname eth0 drop'
  fi
}

driver::power() {
  if [[ $2 == on ]]; then
    docker start "$1" >/dev/null
  elif [[ $(docker container inspect --format '{{.State.Running}}' "$1") == true ]]; then
    driver::network "$1" off # first, or the dying processes would close their connections politely
    docker kill "$1" >/dev/null
  fi
}
