# shellcheck shell=bash disable=SC2154,SC2329 # stages.py sets the variables, and drops this line
is_running() { [[ $(unset "${!SQUEUE_@}" && squeue --noheader --jobs="$1" --format=%T 2>/dev/null) == RUNNING ]]; }

run_task() {
  local cores=${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_ON_NODE:-1}}
  env ${tasks:+"KUBETRON_STAGE_PODS=$tasks"} KUBETRON_STAGE_WORKERS="$cores" \
    srun --ntasks=1 --cpus-per-task="$cores" --export=ALL "${task[@]}" &
  local step=$!
  while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a signal ends a wait early
  wait "$step"
}

# They are an array of this same script. This job waits for none of them, and does what they leave.
start_helpers() {
  ((tasks > 1)) || return 0
  if helpers=$(grep -v '^#SBATCH' "$0" | KUBETRON_HELPS=$SLURM_JOB_ID \
    sbatch --parsable --array="1-$((tasks - 1))" "${helper_options[@]}"); then
    helpers=${helpers%%;*}
    note "$stage: $tasks tasks share the work; the others are job $helpers"
  else
    note "$stage: Slurm has refused the further tasks, so this one does it all"
  fi
}

stop_helpers() { [[ -z $helpers ]] || scancel --quiet "$helpers"; }

on_time_limit() {
  if [[ $stage == prepare ]]; then
    is_time_up=true
    scancel --signal=TERM "$SLURM_JOB_ID"
  else
    note "$stage: the time limit is near; if it ends this job, submit the run again with a longer --stage-time"
  fi
}

give_up() {
  note "$stage: $*"
  [[ $stage != prepare ]] || note "the run's later jobs are cancelled, and have taken no GPU"
  exit "$status"
}

if [[ ${KUBETRON_HELPS-} ]]; then
  is_running "$KUBETRON_HELPS" || exit 0
  tasks=$((SLURM_ARRAY_TASK_COUNT + 1)) KUBETRON_STAGE_INDEX=$SLURM_ARRAY_TASK_ID run_task
  exit
fi

require_folder "$SLURM_JOB_ID" || exit
mkdir -p "$folder/slurm" && mark_folder "$SLURM_JOB_ID" "$SLURM_JOB_NAME" "$stage" || exit
printf '%s\n' "$launch" >"$frozen" || exit
is_time_up=false helpers='' failures=0
trap on_time_limit USR1
trap stop_helpers EXIT
start_helpers

until $is_time_up; do
  run_task && exit
  status=$?
  if $is_time_up; then
    break
  elif ((status > needs_pods_code && status <= needs_pods_code + most_pods)) && [[ -z $tasks ]]; then
    tasks=$((status - needs_pods_code < most_tasks ? status - needs_pods_code : most_tasks))
    note "$stage: exit code $status is no fault, and asks for more tasks"
    start_helpers
  elif ((status == failed_code)); then
    give_up "mend the error above, and submit the run again"
  elif ((status == interrupted_code)); then
    give_up "stopped; submit the run again to go on"
  elif ((++failures > retries)); then
    give_up "failed $failures times, last with exit code $status; if it lacks memory, raise stages.$stage.memory"
  else
    note "$stage: exit code $status; trying again"
    sleep "$((failures ** 2))"
  fi
done

stop_helpers # a requeue leaves the trap no time
status=$interrupted_code
if ! is_running "$SLURM_JOB_ID"; then # scontrol would requeue a cancelled job, too
  exit "$status"
elif (((${SLURM_RESTART_COUNT:-0} + 1) * SECONDS >= deadline_seconds)); then
  give_up "not done within recovery.deadlines.data and .download; submit the run again to go on"
elif $may_requeue && note "$stage: the time limit is near; requeueing" && scontrol requeue "$SLURM_JOB_ID"; then
  exit 0
fi
give_up "not done within the time limit; submit the run again to go on, or raise --stage-time"
