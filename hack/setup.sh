#!/usr/bin/env bash
# Installs what the other scripts need, inside the checkout. A step that is up to date does nothing,
# and different steps may run at once.
#
#   setup.sh venv         .venv: Python 3.12, Kubetron (editable), the trainer and the development packages
#   setup.sh tools        .tools/bin: uv, kubectl, helm, kind, actionlint and shellcheck
#   setup.sh monitoring   .tools/bin: prometheus, promtool and lua, for the tests
#   setup.sh store        .tools/bin: weed, the S3 server of the tests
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

installers() {
  when_changed "$TOOLS/installers" "$(fingerprint "$ROOT/hack/installers.txt")" install_installers
}

install_from_conda() {
  say "installing hack/conda/$1.txt from conda-forge"
  conda_install "$ROOT/hack/conda/$1.txt" "$TOOLS/$1"
}

from_conda() { when_changed "$TOOLS/$1" "$(fingerprint "$ROOT/hack/conda/$1.txt")" install_from_conda "$1"; }

tools() {
  from_conda clients
  ln -sf ../clients/bin/{kubectl,helm,kind,actionlint,shellcheck} "$TOOLS/bin/"
}

# conda-forge's Prometheus comes without it. apt gets a state of its own, so this needs no root and starts no service.
unpack_promtool() {
  local folder=$TOOLS/promtool
  local apt=(apt-get -qq -o "Dir::State::Lists=$folder/apt" -o "Dir::Cache=$folder/apt" -o APT::Sandbox::User=root)
  command -v apt-get >/dev/null || die "the tests need promtool on PATH; it is in each release of Prometheus"
  say "unpacking promtool from its Debian package"
  rm -rf "$folder"
  mkdir -p "$folder/apt/partial"
  (
    cd "$folder/apt"
    "${apt[@]}" update || true # one unreachable source fails it
    # Up to Debian 12 it is part of the server's package.
    "${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus
    dpkg-deb --fsys-tarfile ./*.deb | tar --extract --directory "$folder" --strip-components 3 ./usr/bin/promtool
  ) || die "cannot unpack promtool; put it on PATH yourself"
  rm -rf "$folder/apt"
  ln -sf ../promtool/promtool "$TOOLS/bin/"
}

monitoring() {
  from_conda monitoring
  ln -sf ../monitoring/bin/{prometheus,lua} "$TOOLS/bin/"
  promtool --version &>/dev/null || unpack_promtool
}

store() {
  from_conda store
  ln -sf ../store/bin/weed "$TOOLS/bin/"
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
  uv pip install --quiet --python .venv --constraint constraints.txt \
    --editable '.[trainer,retro]' --group dev || die "cannot install the packages in pyproject.toml from PyPI"
  # Bytecode for what every trainer imports, so that no test's first worker is slow. Most of the rest is never used.
  PYTHONDONTWRITEBYTECODE='' .venv/bin/python -W ignore -c 'import megatron.core, torch._dynamo' &>/dev/null ||
    die "the Python in .venv cannot import megatron.core"
}

venv() {
  cd "$ROOT"
  [[ -e .venv ]] || create_venv
  .venv/bin/python -c 'import sys; sys.exit(sys.version_info < (3, 12))' ||
    die ".venv has no working Python 3.12 or later; remove it, and it will be made again"
  when_changed .venv "$(fingerprint pyproject.toml constraints.txt)" fill_venv
}

for step in "${@:-help}"; do
  [[ $step =~ ^(venv|tools|monitoring|store|kubernetes)$ ]] || { usage && exit 2; }
done
for step in installers "$@"; do locked "$TOOLS/locks/$step" "$step"; done
