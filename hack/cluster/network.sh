# shellcheck shell=bash
# Entering the cluster's network. The command keeps this machine's files and processes.

# write_resolv_conf NAMESERVER
write_resolv_conf() {
  printf 'nameserver %s\nsearch svc.cluster.local cluster.local\noptions ndots:3\n' "$1" >"$STATE/resolv.conf"
}

# enter_network PID COMMAND...: replaces this shell with COMMAND, in the network namespace of PID.
enter_network() {
  local pid=$1 elevate=() drop=()
  shift
  if ((EUID)); then
    elevate=(sudo --preserve-env)
    drop=(setpriv --reuid "$EUID" --regid "$(id -g)" --init-groups env "PATH=$PATH" "HOME=$HOME")
  fi
  # shellcheck disable=SC2016 # the inner shell expands these
  exec "${elevate[@]}" nsenter --target "$pid" --net unshare --mount \
    sh -ec 'mount --bind "$0" /etc/resolv.conf; exec "$@"' "$STATE/resolv.conf" "${drop[@]}" "$@"
}
