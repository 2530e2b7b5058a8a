# shellcheck shell=bash disable=SC2154,SC2329 # script.py sets the variables, and drops this line
checkpoints() { printf '%s\n' "$folder"/checkpoints/*/kubetron.json; }

# SIGTERM has the launchers save and stop. If that outlasts the job, Slurm would not requeue it.
on_time_limit() {
  note "the time limit is near; saving"
  is_time_up=true
  scancel --signal=TERM "$SLURM_JOB_ID"
  {
    sleep "$save_seconds" &>/dev/null || exit
    note "the save has not ended in time; raise --save-seconds"
    kill -KILL "$step"
  } &
  watchdog=$!
  disown
}

require_folder "$SLURM_JOB_ID" || exit
frozen=$folder/slurm/$SLURM_JOB_ID.json
mkdir -p "$folder/slurm" && mark_folder "$SLURM_JOB_ID" "$SLURM_JOB_NAME" train || exit
printf '%s\n' "$launch" >"$frozen" || exit
leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
before=$(checkpoints)
is_time_up=false watchdog=

trap on_time_limit USR1
trap is_time_up=false TERM # after scancel, it waits for the launchers' save

# No launcher is replaced, so once one has ended the others have 30 s to follow.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --export=ALL --kill-on-bad-exit=0 --wait=30 \
  "${launcher[@]}" "$frozen" --output="$folder" --slurm-leader="$leader" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a signal ends a wait early
wait "$step"
status=$?
[[ -z $watchdog ]] || kill -KILL "$watchdog" 2>/dev/null

# Only a run that the time limit has interrupted goes on. scontrol would requeue a cancelled job, too.
if ! $is_time_up || ((status <= 128)) || [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) != RUNNING ]]; then
  exit "$status"
elif [[ $(checkpoints) == "$before" ]]; then
  note "not requeued: the job made no checkpoint, and the next would do the same; raise --time"
elif [[ -e $folder/result.json ]]; then
  note "not requeued: the run has ended"
elif $may_requeue && note "requeueing" && scontrol requeue "$SLURM_JOB_ID"; then
  exit 0
else
  note "not requeued: submit the job again to go on"
fi
exit "$status"
