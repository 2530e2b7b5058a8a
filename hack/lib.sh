# shellcheck shell=bash
# What every script in hack/ starts from.
set -euo pipefail
shopt -s inherit_errexit nullglob

ROOT=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
TOOLS=$ROOT/.tools
# Outside the checkout, so that a fresh clone reuses the images and sees the clusters that are running.
export KUBETRON_CACHE=${KUBETRON_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/kubetron}
export PATH=$TOOLS/bin:$PATH

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

# await SECONDS DESCRIPTION COMMAND...
await() {
  local deadline=$((SECONDS + $1)) what=$2
  shift 2
  until "$@" &>/dev/null; do
    ((SECONDS < deadline)) || die "timed out waiting for $what"
    sleep 0.2
  done
}

# locked FILE COMMAND...: runs COMMAND in a subshell, after any other that holds FILE.
locked() {
  mkdir -p "$(dirname "$1")"
  (
    flock 9
    "${@:2}"
  ) 9>"$1"
}

# when_changed FOLDER FINGERPRINT COMMAND...: the stamp comes last, so an interrupted step runs again.
when_changed() {
  local stamp=$1/.kubetron-stamp wanted=$2
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  "${@:3}"
  echo "$wanted" >"$stamp"
}

# conda_install SPECS PREFIX FLAG...: one at a time, since they share a cache.
conda_install() { locked "$TOOLS/locks/conda" "$TOOLS/installers/bin/python" "$ROOT/hack/conda/install.py" "$@"; }

fingerprint() { cat "$@" | sha256sum | cut -c-16; }

[[ $OSTYPE == linux* ]] || die "these scripts need Linux"
