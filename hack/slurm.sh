#!/usr/bin/env bash
# Runs a command on the login node of a fresh Slurm cluster of two nodes, which ends when the command does.
#
#   slurm.sh [--or-skip] CMD...
#
# It needs root on Debian or Ubuntu; with --or-skip, any other machine gets the reason and exit code 0.
# The cluster lives in namespaces of its own, and its packages are unpacked in .tools/, not installed.
source "$(dirname "$0")/lib.sh"
source "$ROOT/hack/slurm/packages.sh"
source "$ROOT/hack/slurm/cluster.sh"

NAMESPACES=(unshare --net --uts --pid --mount --fork --kill-child --mount-proc)

obstacle() {
  if ((EUID != 0)); then
    echo "a Slurm cluster needs root"
  elif ! command -v apt-get >/dev/null; then
    echo "a Slurm cluster needs Debian or Ubuntu"
  elif ! "${NAMESPACES[@]}" true 2>/dev/null; then
    echo "this machine does not allow new namespaces (an unprivileged container?)"
  fi
}

may_skip=false
[[ ${1:-} == --or-skip ]] && may_skip=true && shift
(($#)) || { usage >&2 && exit 2; }

if reason=$(obstacle) && [[ $reason ]]; then
  $may_skip || die "$reason"
  say "skipped: $reason"
elif [[ $$ == 1 && ${KUBETRON_SLURM:-} == starting ]]; then
  # As the first process of the namespaces, it takes every other with it when it ends.
  trap 'exit 130' INT TERM
  start_cluster
  KUBETRON_SLURM=running "$@"
else
  locked "$TOOLS/slurm.lock" unpack_packages_once
  KUBETRON_SLURM=starting exec "${NAMESPACES[@]}" "$ROOT/hack/slurm.sh" "$@"
fi
