# shellcheck shell=bash
# The hosts node1, node2... each with containerd, a kubelet and kube-proxy. Functions take the node's number.

node_ip() { echo "10.200.0.$((10 + $1))"; }
node_pod_network() { echo "10.201.$1.0/24"; }

connect_node() {
  local node=node$1 ip pods
  ip=$(node_ip "$1")
  pods=$(node_pod_network "$1")
  connect_host "$node" "$ip"
  on control-plane ip route replace "$pods" via "$ip"
  # The control plane has no kube-proxy, and borrows that of the first node.
  if (($1 == 1)); then on control-plane ip route replace "$SERVICE_NETWORK" via "$ip"; fi
  install -D --mode 644 /dev/stdin "$STATE/hosts/$node/cni/pods.conflist" <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "$pods", "routes": [{"dst": "$NETWORK"}]}}
]}
END
}

# The kubelet overwrites these settings, which no namespace covers. It gets plain files in their place.
shield_machine_sysctls() {
  local setting
  for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops} kernel/keys/root_max{keys,bytes}; do
    on "node$1" sh -ec "cat /proc/sys/$setting >/run/${setting##*/}; mount --bind /run/${setting##*/} /proc/sys/$setting"
  done
}

start_kubelet() {
  local node=node$1 config=$STATE/hosts/node$1/kubelet.yaml
  cat >"$config" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: "$PKI/ca.crt"}}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
clusterDNS: [$CONTROL_PLANE_IP]
clusterDomain: cluster.local
resolvConf: ""
makeIPTablesUtilChains: false
volumePluginDir: /run/flexvolume
imageGCHighThresholdPercent: 100 # a collected image could never be pulled again
evictionHard: {memory.available: 100Mi}
END
  start_daemon "$node" kubelet --config "$config" --kubeconfig "$PKI/$node.conf" --node-ip "$(node_ip "$1")"
}

start_proxy() {
  new_user "proxy$1" /CN=system:kube-proxy
  # The zeros keep it from changing this machine's connection tracking.
  start_daemon "node$1" kube-proxy \
    --kubeconfig "$PKI/proxy$1.conf" \
    --proxy-mode nftables \
    --cluster-cidr "$POD_NETWORK" \
    --oom-score-adj 0 \
    --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 \
    --conntrack-tcp-timeout-close-wait 0
}

start_node() {
  new_user "node$1" "/O=system:nodes/CN=system:node:node$1"
  start_host "node$1"
  connect_node "$1"
  shield_machine_sysctls "$1"
  start_containerd "node$1"
  start_kubelet "$1"
  start_proxy "$1"
}

routes_services() { [[ $(on "node$1" nft list table ip kube-proxy) == *"$API_SERVICE_IP"* ]]; }

await_node() {
  await 120 "node$1 to register" kube get node "node$1"
  await 120 "kube-proxy on node$1" routes_services "$1"
}
