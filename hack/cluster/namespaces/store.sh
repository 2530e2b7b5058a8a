# shellcheck shell=bash
# Getting images from buildah into each node's containerd, without moving a heavy layer twice.

LAYOUTS=$KUBETRON_CACHE/layouts # an OCI layout for each image
STORE=$KUBETRON_CACHE/containerd # the images unpacked, which new nodes clone

start_containerd() {
  local folder=$STATE/hosts/$1
  cat >"$folder/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:dev"
  restrict_oom_score_adj = true
  disable_apparmor = true
  cni = {bin_dir = "/usr/lib/cni", conf_dir = "$folder/cni"}
END
  start_daemon "$1" containerd --config "$folder/containerd.toml"
  await 60 "containerd on $1" on "$1" ctr version
}

blobs_of() {
  local manifest
  manifest=$(jq --raw-output '.manifests[0].digest' "$LAYOUTS/$1/index.json")
  echo "$manifest"
  jq --raw-output '.config.digest, .layers[].digest' "$LAYOUTS/$1/blobs/${manifest/://}"
}

# Writes only the blobs that the layout lacks, then removes those of the image's earlier builds.
export_image() {
  local layout=$LAYOUTS/$1 wanted blob
  image_id "$1" >/dev/null || die "localhost/$1:dev is not built; build it with: $0 images"
  mkdir -p "$layout"
  rm -f "$layout/index.json"
  # Not `buildah push`, which compresses every layer again to learn that it is already there.
  skopeo copy --quiet --dest-oci-accept-uncompressed-layers \
    "containers-storage:[overlay@$BUILD/storage+$BUILD/run:$STORAGE_OPTION]localhost/$1:dev" "oci:$layout:localhost/$1:dev"
  wanted=$(blobs_of "$1")
  for blob in "$layout"/blobs/sha256/*; do [[ $wanted == *"${blob##*/}"* ]] || rm "$blob"; done
}

# import_image HOST NAME: containerd accepts an archive without the blobs that it already has.
import_image() {
  local held blob files=(oci-layout index.json)
  held=$(on "$1" ctr --namespace k8s.io content list --quiet)
  for blob in $(blobs_of "$2" | sort --unique); do [[ $held == *"$blob"* ]] || files+=("blobs/${blob/://}"); done
  tar --create --directory "$LAYOUTS/$2" "${files[@]}" | on "$1" ctr --namespace k8s.io images import - >/dev/null
}

update_store() {
  local name
  build_pause_image
  mkdir -p "$STORE"
  start_host store
  on store mount --mkdir --bind "$STORE" /var/lib/containerd
  start_containerd store
  for name in pause "${IMAGES[@]}"; do
    image_id "$name" >/dev/null || continue
    export_image "$name"
    import_image store "$name"
  done
  stop_daemon store containerd
  stop_host store
}

# Layers never change, so nodes share them as hard links. Each needs databases of its own.
clone_store() {
  local clone=$STATE/hosts/$1/lib/containerd database
  mkdir -p "${clone%/*}"
  cp --archive --link "$STORE" "$clone"
  for database in "$STORE"/*/*.db; do cp --remove-destination "$database" "$clone${database#"$STORE"}"; done
}

# stock_nodes COUNT: gives that many nodes, before they start, the images that have been built so far.
stock_nodes() {
  local i
  update_store
  for ((i = 1; i <= $1; i++)); do clone_store "node$i"; done
}
