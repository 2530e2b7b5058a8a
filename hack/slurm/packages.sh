# shellcheck shell=bash
# Slurm and sshd from the machine's distribution. Installing them would add users, and services that start at boot.

SLURM_PACKAGES=(iproute2 munge openssh-client openssh-server slurm-client slurmctld slurmd)
UNPACKED=$TOOLS/slurm

# apt fetches only the dependencies that the machine lacks, so the result is this machine's alone.
unpack_packages_once() {
  when_changed "$UNPACKED" "$(fingerprint "${BASH_SOURCE[0]}" /etc/os-release)" unpack_packages
}

unpack_packages() {
  local archives=$UNPACKED/archives package program
  say "unpacking Debian packages: ${SLURM_PACKAGES[*]}"
  rm -rf "$UNPACKED"
  mkdir -p "$archives/partial" "$UNPACKED"/usr/{bin,sbin,lib}
  ln -s usr/bin usr/sbin usr/lib "$UNPACKED"
  # One unreachable source fails the update, though the others may have all that we need.
  apt-get update -qq || true
  apt-get install -qq --download-only --no-upgrade --no-install-recommends -o "Dir::Cache::archives=$archives" \
    "${SLURM_PACKAGES[@]}" >/dev/null || die "cannot download ${SLURM_PACKAGES[*]}"
  for package in "$archives"/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink --directory "$UNPACKED"
  done
  rm -r "$archives"
  # Debian's installer would make these links.
  for program in "$UNPACKED"/usr/sbin/*-wlm; do ln -s "${program##*/}" "${program%-wlm}"; done
}

# cover FOLDER LAYER: in this mount namespace, the layer's files hide and add to the folder's.
cover() { mount -t overlay overlay -o "lowerdir=$2:$1" "$1"; }

mount_packages() {
  local folder
  for folder in /usr/{bin,sbin,lib}; do cover "$folder" "$UNPACKED$folder"; done
}
