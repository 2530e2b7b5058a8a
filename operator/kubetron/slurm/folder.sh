# shellcheck shell=bash disable=SC2154 # Kubetron sets `folder` and `recipe`, and drops this line
note() { echo "kubetron: $*" >&2; }

# mark_folder ID NAME STAGE
# The folder is a job's for as long as Slurm lists it. The job's own name tells a reused id.
mark_folder() { printf '%s\n' "$recipe" "$2" "$3" >"$folder/slurm/$1.owner"; }

# Prints the id, state, stage and recipe of each job that has marked the folder and that Slurm lists.
listed_jobs() (
  unset "${!SQUEUE_@}"
  declare -A about=() name_of=()
  for mark in "$folder"/slurm/*.owner; do
    id=${mark##*/} && id=${id%.owner}
    [[ $id =~ ^[1-9][0-9]*$ && -r $mark ]] || continue
    { IFS= read -r theirs && IFS= read -r name && { read -r stage || true; }; } <"$mark" || continue
    about[$id]="${stage:-train} $theirs" name_of[$id]=$name
  done
  ((${#about[@]})) || exit 0
  # With a single id that Slurm has forgotten, squeue fails.
  jobs=$(IFS=, && squeue --all --noheader --jobs="${!about[*]}" --format='%A %T %j' 2>/dev/null) || exit 0
  while read -r id state name; do
    if [[ $id && ${name_of[$id]-} == "$name" ]]; then echo "$id ${state,,} ${about[$id]}"; fi
  done <<<"$jobs"
)

# Fails if the folder is a job's of another recipe. Of two jobs that have both marked it, the older has it.
require_folder() (
  own_id=${1-}
  while read -r id state _ theirs; do
    [[ $id && $theirs != "$recipe" ]] || continue
    [[ -e $folder/slurm/$own_id.owner ]] && ((id >= own_id)) && continue
    note "$folder is the folder of recipe $theirs, whose job $id is $state;" \
      "use another --output, or wait for that job to end, or scancel $id"
    exit 1
  done <<<"$(listed_jobs)"
)
