# shellcheck shell=bash
# A host is one process with its own network, mount, PID, UTS and cgroup namespaces. Killing it removes all of
# its processes, mounts and links. Its files are in $STATE/hosts/NAME.

start_time() { awk '{print $22}' "/proc/$1/stat" 2>/dev/null; }

# Fails unless the recorded process is still the one that we started: process ids are reused.
host_pid() {
  local record=$STATE/hosts/$1/init pid started
  [[ -f $record ]] && read -r pid started <"$record" && [[ $(start_time "$pid") == "$started" ]] && echo "$pid"
}

host_running() { host_pid "$1" >/dev/null; }
host_gone() { ! host_running "$1"; }

# on HOST COMMAND...
on() {
  local pid
  pid=$(host_pid "$1") || die "the host $1 is not running"
  PATH=$TOOLS/kubernetes/bin:$PATH:/usr/sbin:/sbin nsenter --target "$pid" --net --mount --pid --uts --cgroup -- "${@:2}"
}

# What outlives this script must not keep its caller's files open, such as a lock or a pipe.
close_inherited_files() {
  local file descriptor
  for file in "/proc/$BASHPID"/fd/*; do
    descriptor=${file##*/}
    ((descriptor <= 2)) || exec {descriptor}>&-
  done
}

start_host() {
  local folder=$STATE/hosts/$1 parent pid
  mkdir -p "$folder"/{lib,log}
  create_host_cgroups "$1"
  (
    join_host_cgroups "$1"
    close_inherited_files
    exec setsid unshare --net --mount --pid --uts --cgroup --fork --kill-child --mount-proc catatonit -P
  ) </dev/null &>"$folder/log/init.log" &
  parent=$!
  disown
  await 10 "the host $1" pgrep --parent "$parent" --exact catatonit
  pid=$(pgrep --parent "$parent")
  echo "$pid $(start_time "$pid")" >"$folder/init"

  on "$1" hostname "$1"
  on "$1" ip link set lo up
  on "$1" sysctl --quiet net.ipv4.ip_forward=1
  on "$1" mount -t tmpfs tmpfs /run
  on "$1" mount --bind "$folder/log" /var/log
  on "$1" mount --bind "$folder/lib" /var/lib
  mount_host_cgroups "$1"
  on "$1" mount --make-rshared /
}

# connect_host HOST IP: to the control plane's bridge.
connect_host() {
  local port=${1:0:15} # the longest name that a link may have
  # Only the network namespace is entered, so that the other host's process id means something.
  nsenter --target "$(host_pid "$1")" --net ip link add eth0 type veth peer name "$port" netns "$(host_pid control-plane)"
  on control-plane ip link set "$port" master br0 up
  on "$1" ip address add "$2/24" dev eth0
  on "$1" ip link set eth0 up
  on "$1" ip route add "$NETWORK" via "$CONTROL_PLANE_IP"
}

stop_host() {
  local pid
  pid=$(host_pid "$1") || return 0
  kill -KILL "$pid"
  await 30 "the host $1 to end" host_gone "$1"
}

# start_daemon HOST PROGRAM ARGUMENT...
start_daemon() {
  local host=$1 name=${2##*/}
  shift
  (
    join_host_cgroups "$host"
    close_inherited_files
    # shellcheck disable=SC2016 # the inner shell expands these
    on "$host" setsid --fork sh -c 'echo $$ >"/run/$0.pid"; exec "$@"' "$name" "$@"
  ) </dev/null &>>"$STATE/hosts/$host/log/$name.log"
}

# daemon_running HOST PROGRAM
daemon_running() {
  # shellcheck disable=SC2016 # the inner shell expands these
  on "$1" sh -ec 'grep -qsx "$0" "/proc/$(cat "/run/$0.pid")/comm"' "$2"
}

# stop_daemon HOST PROGRAM
stop_daemon() {
  daemon_running "$@" || return 0
  # shellcheck disable=SC2016 # the inner shell expands these
  on "$1" sh -ec 'pid=$(cat "/run/$0.pid"); kill "$pid"; while [ -d "/proc/$pid" ]; do sleep 0.1; done' "$2"
}
