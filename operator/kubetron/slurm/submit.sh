# shellcheck shell=bash disable=SC2154 # login.py sets the variables, and drops this line
# submit STAGE NAME ARGUMENT...
# Queues a job after the one before, and prints its id. If Slurm refuses it, the earlier ones are cancelled.
submit() {
  local stage=$1 name=$2 answer id
  shift 2
  ((${#ids[@]} == 0)) || dependency=afterok:${ids[-1]}
  if ! answer=$(
    [[ $stage == train ]] || unset "${!SBATCH_GPU@}" "${!SBATCH_GRES@}" "${!SBATCH_MEM_@}" \
      SBATCH_CPUS_PER_GPU SBATCH_TRES_PER_TASK SBATCH_CONSTRAINT SBATCH_EXCLUSIVE
    sbatch --parsable "${@:1:$#-1}" ${dependency:+"--dependency=$dependency"} "${!#}" </dev/null
  ); then
    ((${#ids[@]} == 0)) || scancel --quiet "${ids[@]}"
    [[ $stage == train ]] || note "Slurm has refused the $stage job, which asks for no GPU." \
      "Give it what this site wants with --stage-partition, --stage-account, --stage-time or --stage-sbatch," \
      "such as --stage-sbatch gpus-per-node=1; or give --no-stages, and the training job does its work"
    exit 1
  fi
  echo "$answer"
  id=$(grep -Eo '^(Submitted batch job )?[0-9]+' <<<"$answer" | tail -n 1)
  [[ $id ]] || exit 0
  ids+=("${id##* }")
  mark_folder "${ids[-1]}" "$name" "$stage" || true
  if $shares_log && ((${#ids[@]} > 1)); then
    ln -s "${ids[0]}.log" "$folder/slurm/${ids[-1]}.log" 2>/dev/null || true
  fi
}

# Does for all the jobs what `sbatch --wait` does for one.
await_jobs() {
  local id state
  unset "${!SQUEUE_@}"
  for id in "${ids[@]}"; do
    while [[ $(squeue --noheader --jobs="$id" 2>/dev/null) ]]; do sleep $((SECONDS < 30 ? 1 : 10)); done
    state=$(squeue --noheader --states=all --jobs="$id" --format=%T 2>/dev/null) || true
    [[ ${state:-COMPLETED} == COMPLETED ]] || { note "job $id has ended as $state; see its log" && exit 1; }
  done
}

require_folder </dev/null || exit
set -e
mkdir -p "$folder/slurm"
ids=()

# An export has the folder until it ends. Slurm cannot add a condition to a list of alternatives.
while read -r id _ stage _; do
  [[ $stage == export && $dependency != *'?'* ]] || continue
  note "the run waits for job $id, which exports an earlier one in its folder"
  dependency=${dependency:+$dependency,}afterany:$id
done <<<"$(listed_jobs </dev/null)"
