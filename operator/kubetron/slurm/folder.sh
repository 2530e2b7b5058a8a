# shellcheck shell=bash disable=SC2154 # Kubetron sets `folder` and `recipe`, and drops this line
# The folder is a job's for as long as Slurm lists it. The job's own name tells a reused id.
mark_folder() { printf '%s\n' "$recipe" "$2" >"$folder/slurm/$1.owner"; }

# Fails if the folder is a job's of another recipe. Of two jobs that have both marked it, the older has it.
require_folder() (
  own_id=${1-} && unset "${!SQUEUE_@}"
  declare -A recipe_of=() name_of=()
  for mark in "$folder"/slurm/*.owner; do
    id=${mark##*/} && id=${id%.owner}
    [[ $id =~ ^[1-9][0-9]*$ && -r $mark ]] || continue
    [[ -e $folder/slurm/$own_id.owner ]] && ((id >= own_id)) && continue
    { IFS= read -r theirs && IFS= read -r name; } <"$mark" || continue
    [[ $theirs == "$recipe" ]] || { recipe_of[$id]=$theirs && name_of[$id]=$name; }
  done
  ((${#recipe_of[@]})) || exit 0
  # With a single id that Slurm has forgotten, squeue fails.
  jobs=$(IFS=, && squeue --all --noheader --jobs="${!recipe_of[*]}" --format='%A %T %j' 2>/dev/null) || exit 0
  while read -r id state name; do
    [[ $id && ${name_of[$id]-} == "$name" ]] || continue
    echo "kubetron: $folder is the folder of recipe ${recipe_of[$id]}, whose job $id is ${state,,};" \
      "use another --output, or wait for that job to end, or scancel $id" >&2
    exit 1
  done <<<"$jobs"
)
