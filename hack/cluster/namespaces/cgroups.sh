# shellcheck shell=bash
# One cgroup for the cluster in each hierarchy, and below it one for each host, which sees that as its root.
# $STATE/cgroups lists them as "MOUNT_POINT FOLDER", since `down` may be called from another cgroup than `up`.

cgroup_v2() { [[ -f /sys/fs/cgroup/cgroup.controllers ]]; }

# Prints "MOUNT_POINT FOLDER" for this process in each mounted hierarchy.
own_cgroups() {
  local controllers path mount
  while IFS=: read -r _ controllers path; do
    if [[ $controllers ]]; then
      mount=$(findmnt --noheadings --first-only --output TARGET --types cgroup --options "$controllers")
    else
      mount=$(findmnt --noheadings --first-only --output TARGET --types cgroup2)
    fi || continue
    grep -qx $$ "$mount$path/cgroup.procs" || die "cannot find this process's cgroup under $mount"
    echo "$mount $mount${path%/}"
  done </proc/$$/cgroup
}

delegates() {
  local controller
  for controller in cpu memory pids; do grep -qw "$controller" "$1/cgroup.subtree_control" || return; done
}

# In v2 only a cgroup with no process of its own can hand controllers down, so any that it has move to a leaf.
delegate() {
  local pid
  mkdir -p "$1/init"
  for pid in $(<"$1/cgroup.procs"); do echo "$pid" >"$1/init/cgroup.procs" || true; done 2>/dev/null
  sed 's/[^ ]\+/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"
}

# In v1 the cluster goes below the caller's cgroup, whose limits then cover it. In v2 that one cannot have
# working children, so it goes below the nearest ancestor that can; in a container, the container's own root.
cluster_parent() {
  local folder=$1
  if cgroup_v2; then
    until delegates "$folder" || [[ $folder == /sys/fs/cgroup ]]; do folder=${folder%/*}; done
    delegates "$folder" || delegate "$folder" || true
    delegates "$folder" || die "the cpu, memory and pids controllers are not available in $folder"
  fi
  echo "$folder"
}

new_cgroup() {
  local setting
  mkdir "$1"
  cgroup_v2 && return
  for setting in cpuset.cpus cpuset.mems; do # a new v1 cpuset is empty, and admits no process
    [[ ! -f $1/$setting ]] || cat "$1/../$setting" >"$1/$setting"
  done
}

# A whole cluster would otherwise get no more of a busy machine than one process does.
double_cpu_weight() {
  [[ ! -f $1/cpu.shares ]] || echo 2048 >"$1/cpu.shares"
  [[ ! -f $1/cpu.weight ]] || echo 200 >"$1/cpu.weight"
}

remove_cgroup() { [[ ! -d $1 ]] || await 20 "the removal of $1" find "$1" -depth -type d -delete; }

create_cgroups() {
  local own mount folder tree
  own=$(own_cgroups)
  while read -r mount folder; do
    tree=$(cluster_parent "$folder")/kubetron-$KUBETRON_CLUSTER
    if [[ -d $tree && $(find "$tree" -name cgroup.procs -exec cat {} +) ]]; then
      die "$tree is in use by another cluster; set KUBETRON_CLUSTER to another name"
    fi
    remove_cgroup "$tree"
    echo "$mount $tree" >>"$STATE/cgroups"
    new_cgroup "$tree"
    double_cpu_weight "$tree"
    if cgroup_v2; then delegate "$tree"; fi
  done <<<"$own"
}

remove_cgroups() {
  local tree
  [[ -f $STATE/cgroups ]] || return 0
  while read -r _ tree; do remove_cgroup "$tree"; done <"$STATE/cgroups"
  rm "$STATE/cgroups"
}

create_host_cgroups() {
  local tree
  while read -r _ tree; do new_cgroup "$tree/$1"; done <"$STATE/cgroups"
}

remove_host_cgroups() {
  local tree
  while read -r _ tree; do remove_cgroup "$tree/$1"; done <"$STATE/cgroups"
}

# Moves the calling shell into the host's cgroups.
join_host_cgroups() {
  local tree folder
  while read -r _ tree; do
    folder=$tree/$1
    [[ ! -d $folder/init ]] || folder+=/init
    echo 0 >"$folder/cgroup.procs"
  done <"$STATE/cgroups"
}

# Replaces the host's /sys/fs/cgroup with its own subtrees, so that its kubelet can name nothing outside them.
mount_host_cgroups() {
  local mount tree
  on "$1" mkdir /run/cgroup
  cgroup_v2 || on "$1" mount -t tmpfs tmpfs /run/cgroup
  while read -r mount tree; do
    if cgroup_v2; then delegate "$tree/$1"; fi
    on "$1" mount --mkdir --bind "$tree/$1" "/run/cgroup${mount#/sys/fs/cgroup}"
  done <"$STATE/cgroups"
  on "$1" sh -ec 'umount --recursive /sys/fs/cgroup; mount --move /run/cgroup /sys/fs/cgroup'
}
