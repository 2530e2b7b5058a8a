#!/usr/bin/env bash
# Installs what the other scripts need, inside the checkout. A step that is up to date does nothing.
#
#   setup.sh venv         .venv: Python 3.12, Kubetron (editable), the trainer and the development packages
#   setup.sh tools        .tools/bin: uv, kubectl, helm, kind, actionlint and shellcheck
#   setup.sh kubernetes   .tools/kubernetes: the servers, for a cluster in private namespaces
source "$(dirname "$0")/lib.sh"

install_installers() {
  local python=$TOOLS/installers/bin/python
  say "installing uv and py-rattler"
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    die "set-up needs python3, version 3.10 or later, on PATH"
  python3 -m venv --clear "$TOOLS/installers" ||
    die "python3 cannot make a virtual environment; on Debian or Ubuntu, install python3-venv"
  "$python" -m pip install --quiet --requirement "$ROOT/hack/installers.txt" ||
    die "cannot install the packages in hack/installers.txt from PyPI"
  mkdir -p "$TOOLS/bin"
  ln -sf ../installers/bin/uv "$TOOLS/bin/"
}

installers() { when_changed "$TOOLS/installers" "$(fingerprint "$ROOT/hack/installers.txt")" install_installers; }

install_from_conda() {
  say "installing hack/conda/$1.txt from conda-forge"
  "$TOOLS/installers/bin/python" "$ROOT/hack/conda/install.py" "$ROOT/hack/conda/$1.txt" "$TOOLS/$1"
}

from_conda() { when_changed "$TOOLS/$1" "$(fingerprint "$ROOT/hack/conda/$1.txt")" install_from_conda "$1"; }

tools() {
  from_conda clients
  ln -sf ../clients/bin/{kubectl,helm,kind,actionlint,shellcheck} "$TOOLS/bin/"
}

kubernetes() { from_conda kubernetes; }

create_venv() {
  local python
  if ! python=$(uv python find --system --no-project 3.12 2>/dev/null); then
    from_conda python
    python=$TOOLS/python/bin/python
  fi
  uv venv --quiet --python "$python" .venv
}

fill_venv() {
  say "installing Python packages into .venv (about 5 GB the first time, mostly torch)"
  # Without bytecode, each of the many processes that the tests start would compile torch for itself.
  uv pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt \
    --editable '.[trainer,retro]' --group dev || die "cannot install the packages in pyproject.toml from PyPI"
}

venv() {
  cd "$ROOT"
  [[ -e .venv ]] || create_venv
  .venv/bin/python -c 'import sys; sys.exit(sys.version_info < (3, 12))' ||
    die ".venv has no working Python 3.12 or later; remove it, and it will be made again"
  when_changed .venv "$(fingerprint pyproject.toml constraints.txt)" fill_venv
}

main() {
  installers
  for step; do "$step"; done
}

for step in "${@:-help}"; do
  [[ $step =~ ^(venv|tools|kubernetes)$ ]] || { usage && exit 2; }
done
locked "$TOOLS/lock" main "$@"
