# shellcheck shell=bash
# Breaking a node, all inside the cluster's own namespaces. Its volumes stay in its reach whatever happens.

driver::has_node() { [[ $1 =~ ^node[1-9]$ && -d $STATE/hosts/$1 ]]; }

driver::kubelet() {
  if [[ $2 == off ]]; then
    stop_daemon "$1" kubelet
  elif ! daemon_running "$1" kubelet; then
    start_kubelet "${1#node}"
  fi
}

# Off the bridge, the node still has its link and routes: packets vanish, and neither side is told.
driver::network() {
  if [[ $2 == off ]]; then
    on control-plane ip link set "$1" nomaster
  else
    on control-plane ip link set "$1" master br0
  fi
}

driver::power() {
  if [[ $2 == on ]]; then
    host_running "$1" || start_node "${1#node}"
  elif host_running "$1"; then
    on control-plane ip link delete "$1" # first, or the dying processes would close their connections politely
    stop_host "$1"
    remove_host_cgroups "$1"
  fi
}
