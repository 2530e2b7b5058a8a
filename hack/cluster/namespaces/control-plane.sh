# shellcheck shell=bash
# The host that runs the API server, the controllers and DNS, and whose bridge joins the nodes. It is no Node.

start_api_server() {
  new_key service-accounts
  new_certificate apiserver /CN=apiserver \
    "subjectAltName=IP:$CONTROL_PLANE_IP,IP:$API_SERVICE_IP,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
  # /run is a tmpfs, which makes etcd's fsync free.
  start_daemon control-plane /usr/bin/etcd --data-dir /run/etcd --logger zap
  # OwnerReferencesPermissionEnforcement is off in most clusters; the chart's RBAC must do for those that have it.
  start_daemon control-plane kube-apiserver \
    --etcd-servers http://127.0.0.1:2379 \
    --advertise-address "$CONTROL_PLANE_IP" \
    --service-cluster-ip-range "$SERVICE_NETWORK" \
    --authorization-mode Node,RBAC \
    --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
    --disable-admission-plugins "$DISABLED_ADMISSION" \
    --enable-aggregator-routing \
    --feature-gates DRAExtendedResource=true \
    --allow-privileged \
    --client-ca-file "$PKI/ca.crt" \
    --tls-cert-file "$PKI/apiserver.crt" \
    --tls-private-key-file "$PKI/apiserver.key" \
    --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file "$PKI/service-accounts.key" \
    --service-account-signing-key-file "$PKI/service-accounts.key" \
    --kubelet-preferred-address-types InternalIP \
    --kubelet-client-certificate "$PKI/admin.crt" \
    --kubelet-client-key "$PKI/admin.key"
  await 120 "the API server" kube get --raw /readyz
}

start_controllers() {
  new_user manager /CN=system:kube-controller-manager
  new_user scheduler /CN=system:kube-scheduler
  start_daemon control-plane kube-controller-manager \
    --kubeconfig "$PKI/manager.conf" \
    --leader-elect=false \
    --secure-port 0 \
    --controllers "$CONTROLLERS" \
    --kube-api-qps "$API_QPS" --kube-api-burst "$API_QPS" \
    --use-service-account-credentials \
    --service-account-private-key-file "$PKI/service-accounts.key" \
    --root-ca-file "$PKI/ca.crt" \
    --flex-volume-plugin-dir /run/flexvolume
  start_daemon control-plane kube-scheduler --kubeconfig "$PKI/scheduler.conf" --leader-elect=false --secure-port 0 \
    --feature-gates DRAExtendedResource=true --kube-api-qps "$API_QPS" --kube-api-burst "$API_QPS"
  await 120 "the controller manager" kube get serviceaccount default
}

start_dns() {
  local config=$STATE/hosts/control-plane/Corefile
  cat >"$config" <<END
cluster.local in-addr.arpa {
  bind $CONTROL_PLANE_IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig "$PKI/admin.conf" kubetron
  }
}
END
  start_daemon control-plane coredns -conf "$config"
}

start_control_plane() {
  new_authority
  new_user admin /O=system:masters/CN=admin
  cp "$PKI/admin.conf" "$KUBECONFIG"
  start_host control-plane
  # A bridge with no address of its own takes that of a port, and changes it as nodes join.
  on control-plane ip link add br0 address 02:00:00:00:00:01 type bridge
  on control-plane ip address add "$CONTROL_PLANE_IP/24" dev br0
  on control-plane ip link set br0 up
  start_api_server
  start_dns
  start_controllers
}
