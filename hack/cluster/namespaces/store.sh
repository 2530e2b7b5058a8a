# shellcheck shell=bash
# Getting images from buildah into each node's containerd, with no layer packed, copied or unpacked.
# Both keep a layer as a folder for overlayfs, so a node's snapshot can be a link to buildah's files.

LAYERS=$STATE/layers # hard links to buildah's layers, which a later build may prune
LAYOUTS=$STATE/layouts # an OCI layout for each image, with its manifest and configuration but no layer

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

ctr_on() { on "$1" ctr --namespace k8s.io "${@:2}"; }

digest() { echo "sha256:$(sha256sum | cut -d ' ' -f 1)"; }

# Prints buildah's id and the digest of each of the image's layers, from the bottom up.
layers_of() {
  jq --raw-output --arg image "localhost/$1:dev" --slurpfile layers "$BUILD/storage/overlay-layers/layers.json" '
    INDEX($layers[0][]; .id) as $by_id
    | [$by_id[.[] | select(.names | index($image)).layer] | recurse($by_id[.parent // empty])]
    | reverse[] | "\(.id) \(."diff-digest")"' "$BUILD/storage/overlay-images/images.json"
}

# add_blob LAYOUT: takes the blob on standard input, and prints its path.
add_blob() {
  local blob=$1/blob path
  cat >"$blob"
  path=$1/blobs/$(digest <"$blob" | tr : /)
  mv "$blob" "$path"
  echo "$path"
}

export_image() {
  local layout=$LAYOUTS/$1 image manifest layer
  image=$(builder inspect --type image "localhost/$1:dev" 2>/dev/null) ||
    die "localhost/$1:dev is not built; build it with: $0 images"
  rm -rf "$layout"
  mkdir -p "$layout/blobs/sha256" "$LAYERS"
  jq --join-output .Config <<<"$image" | add_blob "$layout" >/dev/null
  manifest=$(jq --join-output .Manifest <<<"$image" | add_blob "$layout")
  echo '{"imageLayoutVersion": "1.0.0"}' >"$layout/oci-layout"
  cat >"$layout/index.json" <<END
{"schemaVersion": 2, "manifests": [{
  "mediaType": "application/vnd.oci.image.manifest.v1+json",
  "digest": "sha256:${manifest##*/}",
  "size": $(stat --format %s "$manifest"),
  "annotations": {"io.containerd.image.name": "localhost/$1:dev"}
}]}
END
  layers_of "$1" >"$layout.layers"
  while read -r layer _; do
    [[ ! -d $LAYERS/$layer ]] || continue
    rm -rf "$LAYERS/draft"
    cp --archive --link "$BUILD/storage/overlay/$layer/diff" "$LAYERS/draft"
    mv "$LAYERS/draft" "$LAYERS/$layer"
  done <"$layout.layers"
}

# link_snapshot HOST NAME PARENT LAYER
link_snapshot() {
  local draft=draft-$SRANDOM folder
  ctr_on "$1" snapshots prepare "$draft" "$3"
  # The command that it prints has the new folder before those of its parents.
  folder=$(ctr_on "$1" snapshots mounts / "$draft" | grep -oE '/var/lib/containerd/[^ ,:]+/fs' | sed -n 1p)
  folder=$STATE/hosts/$1/lib${folder#/var/lib}
  rmdir "$folder"
  ln -s "$LAYERS/$4" "$folder"
  ctr_on "$1" snapshots commit "$2" "$draft"
}

# import_image HOST NAME: containerd asks for no layer that it has a snapshot of, named by the OCI chain id.
import_image() {
  local held layer diff parent='' chain
  held=$(ctr_on "$1" snapshots list | cut -d ' ' -f 1)
  while read -r layer diff; do
    chain=$diff
    [[ ! $parent ]] || chain=$(printf '%s %s' "$parent" "$diff" | digest)
    [[ $held == *"$chain"* ]] || link_snapshot "$1" "$chain" "$parent" "$layer"
    parent=$chain
  done <"$LAYOUTS/$2.layers"
  tar --create --directory "$LAYOUTS/$2" oci-layout index.json blobs | ctr_on "$1" images import - >/dev/null
}

# stock_nodes COUNT: gives that many nodes, before they start, the images that have been built so far.
stock_nodes() {
  local name i
  build_pause_image
  start_host store
  start_containerd store
  for name in pause "${IMAGES[@]}"; do
    image_id "$name" >/dev/null || continue
    export_image "$name"
    import_image store "$name"
  done
  stop_daemon store containerd
  stop_host store
  for ((i = 1; i <= $1; i++)); do
    mkdir -p "$STATE/hosts/node$i/lib"
    cp --archive "$STATE/hosts/store/lib/containerd" "$STATE/hosts/node$i/lib/"
  done
}
