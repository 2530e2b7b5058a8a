# shellcheck shell=bash
# What the driver needs from this machine.

DEBIAN_PACKAGES=(
  buildah catatonit containerd containernetworking-plugins debian-archive-keyring etcd-server iproute2 jq
  mmdebstrap nftables openssl procps runc
)

check_machine() {
  ((EUID == 0)) || die "no Docker engine answers, and a cluster without one needs root: start Docker, or use sudo"
  unshare --net --mount --pid --cgroup --fork true ||
    die "no Docker engine answers, and this machine does not allow new namespaces (an unprivileged container?)"
  mkdir -p "$KUBETRON_CACHE"
  [[ $(stat --file-system --format %T "$KUBETRON_CACHE") != overlayfs ]] ||
    die "$KUBETRON_CACHE is on overlayfs, which cannot hold images; set KUBETRON_CACHE to a folder on a disk"
}

install_debian_packages() {
  local package missing=()
  command -v apt-get >/dev/null || die "no Docker engine answers, and a cluster without one needs Debian or Ubuntu"
  for package in "${DEBIAN_PACKAGES[@]}"; do
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing Debian packages: ${missing[*]}"
  # One unreachable source fails the update, though the others may have all that we need.
  apt-get update -qq || true
  # --no-remove: apt would otherwise make room for Debian's containerd by removing Docker's.
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-remove --no-install-recommends "${missing[@]}" >/dev/null ||
    die "cannot install ${missing[*]}"
}
