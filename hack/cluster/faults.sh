# shellcheck shell=bash
# Breaking nodes and workers. A driver defines driver::kubelet, network and power, which take a node and on or off.

STABLE_NODES=3 # for the operator and for ordinary runs; the tests break only the others

label_nodes() {
  local workers
  mapfile -t workers < <(worker_nodes)
  label_as stable "${workers[@]:0:STABLE_NODES}"
  label_as breakable "${workers[@]:STABLE_NODES}"
}

# label_as ROLE NODE...
label_as() { (($# == 1)) || kube label "${@:2}" "test.kubetron.dev/role=$1" >/dev/null; }

# switch PART NODE on|off
switch() {
  require_running
  (($# == 3)) && [[ $3 == on || $3 == off ]] || die "usage: $0 $1 NODE on|off"
  driver::has_node "$2" || die "the cluster '$KUBETRON_CLUSTER' has no node '$2'"
  "driver::$1" "$2" "$3"
}

# Workers are named after their rank, and so are the processes that they fork: the parent is the one to signal.
# shellcheck disable=SC2016 # the pod's shell expands these
SIGNAL_WORKER='
is_worker() { read -r name 2>/dev/null <"/proc/$1/comm" && [ "$name" = "rank-$rank" ]; }
rank=$0
for folder in /proc/[0-9]*; do
  is_worker "${folder#/proc/}" && read -r pid _ state parent _ <"$folder/stat" || continue
  [ "$state" = Z ] || is_worker "$parent" || { kill -s "$1" "$pid" && exec date +%s.%N; }
done
echo "no worker of rank $rank runs in this pod" >&2
exit 1'

signal() {
  require_running
  (($# == 4)) || die "usage: $0 signal NAMESPACE POD RANK SIGNAL"
  kube --namespace "$1" exec "$2" -- sh -c "$SIGNAL_WORKER" "$3" "$4"
}
