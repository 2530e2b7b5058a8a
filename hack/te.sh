#!/usr/bin/env bash
# Runs a command in an environment that has the real Transformer Engine, on a machine that needs no GPU.
#
#   te.sh pytest tests/te
#
# The environment is .tools/te. It is for tests only: no kernel can run in it.
source "$(dirname "$0")/lib.sh"

TE=$TOOLS/te
PYTHON=$TE/venv/bin/python
REQUIREMENTS=$ROOT/hack/te/requirements.txt
VERSION=$(sed -n 's/^transformer-engine==//p' "$REQUIREMENTS")
CUDA=$TE/cuda/targets/x86_64-linux
# Transformer Engine links to a function that is not in the version that torch pins.
CUBLAS=nvidia-cublas==13.2.0.9

install_cuda() {
  say "installing hack/conda/cuda.txt from conda-forge"
  "$TOOLS/installers/bin/python" "$ROOT/hack/conda/install.py" "$ROOT/hack/conda/cuda.txt" "$TE/cuda"
  mkdir "$TE/cuda/driver"
  cp "$CUDA/lib/stubs/libcuda.so" "$TE/cuda/driver/libcuda.so.1"
}

install_packages() {
  say "installing Python packages into .tools/te"
  uv venv --quiet --clear --python .venv/bin/python "$TE/venv"
  uv pip install --quiet --python "$PYTHON" --constraint constraints.txt --editable '.[trainer]' \
    --group dev --requirement "$REQUIREMENTS" || die "cannot install the packages in $REQUIREMENTS from PyPI"
  uv pip install --quiet --python "$PYTHON" --no-deps "$CUBLAS" || die "cannot install $CUBLAS from PyPI"

  local wheels=$KUBETRON_CACHE/transformer-engine/$VERSION
  wheels+=-$(fingerprint <("$PYTHON" --version) <(grep ^torch== constraints.txt))
  locked "$wheels.lock" build_once "$wheels"
  uv pip install --quiet --python "$PYTHON" --no-deps "$wheels"/*.whl
}

# build_once FOLDER: PyPI has the binding to torch only as source.
build_once() {
  [[ -d $1 ]] && return
  command -v "${CXX:-g++}" >/dev/null ||
    die "building Transformer Engine needs a C++ compiler; on Debian or Ubuntu, install g++"
  say "building transformer-engine-torch $VERSION (about 3 minutes, once)"
  local work=$1.partial
  rm -rf "$work" && mkdir -p "$work/source" && cd "$work"
  # Unless it is forced to build, its setup.py downloads a wheel from elsewhere.
  export NVTE_PYTORCH_FORCE_BUILD=TRUE
  export NVTE_BUILD_USE_NVIDIA_WHEELS=1 CUDA_HOME=$TE/cuda CPATH=$CUDA/include:$CUDA/include/cccl
  "$PYTHON" -m pip download --no-deps --no-build-isolation --no-binary :all: \
    "transformer-engine-torch==$VERSION" &>log || die "cannot download its source from PyPI; see $work/log"
  tar --extract --file ./*.tar.gz --strip-components 1 --directory source
  compile_as_one_file
  "$PYTHON" -m pip wheel --verbose --no-index --no-deps --no-build-isolation --wheel-dir wheel ./source &>>log ||
    die "cannot build transformer-engine-torch; see $work/log"
  mv wheel "$1"
  rm -rf "$work"
}

# Each of some thirty files would parse torch's headers for itself, and optimize code that never runs.
compile_as_one_file() {
  local file files
  sed -i 's/-O3/-O0/' source/build_tools/pytorch.py
  files=$(find source/csrc -name '*.cpp' | sort)
  for file in $files; do
    mv "$file" "$file.inc"
    echo "#include \"${file#source/csrc/}.inc\"" >>source/csrc/all.cpp
  done
}

set_up() {
  cd "$ROOT"
  when_changed "$TE/cuda" "$(fingerprint hack/conda/cuda.txt)" install_cuda
  when_changed "$TE/venv" "$(fingerprint pyproject.toml constraints.txt "$REQUIREMENTS" - <<<"$CUBLAS")" install_packages
}

[[ ${1:--} != -* ]] || { usage && exit 2; }
[[ $(uname -m) == x86_64 ]] || die "the Transformer Engine environment needs an x86-64 machine"
"$ROOT/hack/setup.sh" venv
export PATH=$TE/venv/bin:$PATH LD_LIBRARY_PATH=$TE/cuda/driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
locked "$TE/lock" set_up
export KUBETRON_TE=1 # without which pytest leaves tests/te alone
exec "$@"
