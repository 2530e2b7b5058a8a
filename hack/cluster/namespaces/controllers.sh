# shellcheck shell=bash
# The controllers of JobSet, Kubeflow and Kueue, from binaries. Each runs on a host of its own, as it would in a pod.

declare -A CONTROLLER_IPS=([jobset]=10.200.0.2 [training-operator]=10.200.0.3 [kueue]=10.200.0.4 [trainer]=10.200.0.5)

# start_controller_host NAME CRD_FOLDER: installs the CRDs, and puts the controller's files in /run/NAME on a new host.
start_controller_host() {
  local ip=${CONTROLLER_IPS[$1]} crds=$KUBETRON_UPSTREAM_CRDS/$2
  say "starting $1"
  kube apply --server-side --filename "$crds" >/dev/null
  await 60 "the CRDs in $crds" kube wait --for condition=Established --filename "$crds"
  new_certificate "$1" "/CN=$1" "subjectAltName=IP:$ip"
  start_host "$1"
  connect_host "$1" "$ip"
  on "$1" install -D "$KUBETRON_CONTROLLER_BINARIES/$1" "/run/$1/$1"
  on "$1" install -D "$PKI/$1.crt" "/run/$1/certs/tls.crt"
  on "$1" install -D "$PKI/$1.key" "/run/$1/certs/tls.key"
  kube config view --flatten | on "$1" install /dev/stdin "/run/$1/kubeconfig"
}

# configure_controller NAME API_VERSION: takes more settings on standard input.
configure_controller() {
  cat - <(
    cat <<END
apiVersion: $2
kind: Configuration
internalCertManagement: {enable: false}
leaderElection: {leaderElect: false}
webhook: {certDir: /run/$1/certs}
END
  ) | on "$1" install /dev/stdin "/run/$1/config.yaml"
}

# mount_default_certificate NAME: where controller-runtime looks unless it is told otherwise.
mount_default_certificate() {
  on "$1" mount -t tmpfs tmpfs /tmp
  on "$1" mount --mkdir --bind "/run/$1/certs" /tmp/k8s-webhook-server/serving-certs
}

# run_controller NAME FLAG...
run_controller() {
  start_daemon "$1" "/run/$1/$1" --kubeconfig "/run/$1/kubeconfig" "${@:2}"
  await 120 "$1, whose log is in $STATE/hosts/$1/log" kube get --server http://"${CONTROLLER_IPS[$1]}":8081 --raw /readyz
}

# register_webhooks NAME GROUP/VERSION/KIND...: at the paths that controller-runtime gives them.
# ACTIONS and OPERATIONS replace the defaults.
register_webhooks() {
  local action resource group version kind
  for action in ${ACTIONS:-mutate validate}; do
    action=${action%e}
    printf -- '---\napiVersion: admissionregistration.k8s.io/v1\nkind: %s\n' "${action^}ingWebhookConfiguration"
    printf 'metadata: {name: %s}\nwebhooks:\n' "$1-${2##*/}"
    for resource in "${@:2}"; do
      IFS=/ read -r group version kind <<<"$resource"
      cat <<END
- name: $kind.$1.test.kubetron.dev
  admissionReviewVersions: [v1]
  sideEffects: None
  clientConfig:
    url: https://${CONTROLLER_IPS[$1]}:9443/${action}e-${group//./-}-$version-$kind
    caBundle: $(base64 --wrap 0 "$PKI/ca.crt")
  rules: [{apiGroups: [$group], apiVersions: [$version], resources: [${kind}s], operations: [${OPERATIONS:-CREATE}]}]
END
    done
  done | kube apply --filename - >/dev/null
}

start_jobset() {
  start_controller_host jobset jobset
  configure_controller jobset config.jobset.x-k8s.io/v1alpha1 </dev/null
  run_controller jobset --config /run/jobset/config.yaml
  register_webhooks jobset jobset.x-k8s.io/v1alpha2/jobset
}

# It always makes a certificate of its own, and waits for one in /tmp. Its webhook only validates, and is left out.
start_training-operator() {
  start_controller_host training-operator pytorchjob
  kube create namespace kubeflow >/dev/null
  kube --namespace kubeflow create secret generic training-operator-webhook-cert >/dev/null
  mount_default_certificate training-operator
  run_controller training-operator --enable-scheme pytorchjob
}

# Kubeflow Trainer 2, which makes JobSets.
start_trainer() {
  host_running jobset || die "trainer needs jobset beside it in $KUBETRON_CONTROLLER_BINARIES"
  start_controller_host trainer trainjob
  mount_default_certificate trainer
  on trainer install /dev/stdin /run/trainer/config.yaml <<END
apiVersion: config.trainer.kubeflow.org/v1alpha1
kind: Configuration
certManagement: {enable: false}
leaderElection: {leaderElect: false}
END
  run_controller trainer --config /run/trainer/config.yaml
  OPERATIONS=CREATE,UPDATE register_webhooks trainer trainer.kubeflow.org/v1alpha1/trainjob
  ACTIONS=validate register_webhooks trainer trainer.kubeflow.org/v1alpha1/trainingruntime
}

start_kueue() {
  local frameworks=batch/job resources=(batch/v1/job kueue.x-k8s.io/v1beta2/{clusterqueue,resourceflavor,workload})
  if host_running jobset; then
    frameworks+=,jobset.x-k8s.io/jobset resources+=(jobset.x-k8s.io/v1alpha2/jobset)
  fi
  if host_running training-operator; then
    frameworks+=,kubeflow.org/pytorchjob resources+=(kubeflow.org/v1/pytorchjob)
  fi
  if host_running trainer; then
    frameworks+=,trainer.kubeflow.org/trainjob resources+=(trainer.kubeflow.org/v1alpha1/trainjob)
  fi
  start_controller_host kueue kueue
  # It reads the certificate of its metrics from a fixed place in /etc, which is the machine's.
  on kueue mkdir -p /run/etc/kueue/metrics
  on kueue ln -s /run/kueue/certs /run/etc/kueue/metrics/
  on kueue mount -t overlay -o lowerdir=/run/etc:/etc overlay /etc
  configure_controller kueue config.kueue.x-k8s.io/v1beta2 <<END
integrations: {frameworks: [$frameworks]}
featureGates: {VisibilityOnDemand: false}
END
  run_controller kueue --config /run/kueue/config.yaml
  register_webhooks kueue "${resources[@]}"
}

driver::start_controllers() {
  local name found=false
  for name in jobset training-operator trainer kueue; do # Kueue last, so that it finds the others
    [[ -x $KUBETRON_CONTROLLER_BINARIES/$name ]] || continue
    found=true
    host_running "$name" || "start_$name"
  done
  $found || die "$KUBETRON_CONTROLLER_BINARIES has no program named jobset, training-operator, trainer or kueue"
}
