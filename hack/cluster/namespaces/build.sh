# shellcheck shell=bash
# Building images with buildah. Nothing is pulled: the bases come from Debian's and conda-forge's packages.

BUILD=$KUBETRON_CACHE/build

# Without it a mount can stay behind in the cache, which then cannot be deleted.
STORAGE_OPTION=overlay.skip_mount_home=true

builder() {
  buildah --root "$BUILD/storage" --runroot "$BUILD/run" --storage-driver overlay --storage-opt "$STORAGE_OPTION" "$@"
}

image_id() { builder images --quiet --no-trunc "localhost/$1:dev" 2>/dev/null; }

build_pause_image() {
  local container
  image_id pause >/dev/null && return
  container=$(builder from scratch)
  builder add --quiet "$container" "$(command -v catatonit)" /pause
  builder config --entrypoint '["/pause", "-P"]' "$container"
  builder commit --quiet --rm "$container" localhost/pause:dev >/dev/null
}

# Stands in for python:3.12-slim.
build_python_image() {
  local stamp=$BUILD/python.stamp work=$BUILD/python wanted container
  wanted=$(fingerprint "$ROOT/hack/conda/python.txt")
  image_id kubetron-python >/dev/null && [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  say "making a base image with Python 3.12"
  rm -rf "$work"
  mkdir -p "$work"
  mmdebstrap --quiet --variant essential --include libstdc++6 \
    --dpkgopt 'path-exclude=/usr/share/doc/*' \
    --dpkgopt 'path-exclude=/usr/share/locale/*' \
    --dpkgopt 'path-exclude=/usr/share/man/*' \
    bookworm "$work/debian.tar" || die "cannot make a Debian root file system"
  conda_install "$ROOT/hack/conda/python.txt" "$work/python" --runs-at /usr/local
  rm -rf "$work"/python/{conda-meta,include,man,share/{doc,man}}

  container=$(builder from scratch)
  builder add --quiet "$container" "$work/debian.tar" /
  builder run --isolation chroot "$container" rm -rf /usr/local
  builder add --quiet "$container" "$work/python" /usr/local
  builder config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin --cmd python "$container"
  builder run --isolation chroot "$container" \
    python -m compileall -q -f -j0 --invalidation-mode unchecked-hash -x '/tests?/' /usr/local/lib/python3.12
  builder commit --quiet --rm "$container" localhost/kubetron-python:dev >/dev/null
  rm -rf "$work"
  echo "$wanted" >"$stamp"
}

# Old builds take space and slow every cache look-up. Pruning costs the build stages' cache, so it is done seldom.
prune_old_builds() {
  local count
  count=$(builder images --quiet --filter dangling=true | wc -l)
  ((count >= 60)) || return 0
  builder rm --all >/dev/null # what an interrupted build has left keeps its image in use
  builder rmi --prune >/dev/null
}

prepare_builds() {
  mkdir -p "$BUILD"
  prune_old_builds
  # Builds trust the authorities that this machine trusts, or they would fail behind a company's proxy.
  printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n' >"$BUILD/pip.conf"
}

# build_image NAME DOCKERFILE FLAG...
build_image() {
  local log=$BUILD/$1.log
  builder build --isolation chroot --pull-never --layers \
    --volume /etc/ssl/certs:/etc/ssl/certs:ro --volume "$BUILD/pip.conf:/etc/pip.conf:ro" \
    --tag "localhost/$1:dev" --file "$2" "${@:3}" . &>"$log" && return
  tail -n 30 "$log" >&2
  die "cannot build $2; the whole log is in $log"
}
