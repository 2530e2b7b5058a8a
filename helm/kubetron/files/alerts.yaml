# A plain Prometheus rules file. docs/monitoring.md says what to do about each alert.
#
# A run's series move to another pod when the leader changes. So each rule looks back two minutes and drops the
# pod's labels; otherwise a failover would resolve every alert and start its `for` again.
groups:
  - name: kubetron-operator
    rules:
      - alert: KubetronOperatorDown
        expr: absent(kubetron_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of Kubetron's operator can be scraped
          description: Runs go on training, but none starts, no lost pod is replaced, and no run can raise an alert.

      - alert: KubetronNoLeader
        expr: max(kubetron_leader) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of Kubetron's operator leads
          description: Runs go on training, but none starts, no lost pod is replaced, and no run can raise an alert.

      - alert: KubetronSeveralLeaders
        expr: sum(max by (instance) (kubetron_leader)) > 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} of Kubetron's operators lead"
          description: They may promise one node to two runs. Look for a second installation.

      - alert: KubetronReconcileErrors
        expr: sum(rate(kubetron_reconcile_duration_seconds_count{outcome="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Kubetron's operator keeps failing to reconcile
          description: Its log names the recipe and has the exception.

      - alert: KubetronWebhookErrors
        expr: sum(increase(kubetron_admissions_total{verdict="error"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Kubetron's webhook could not review a recipe
          description: The controller checks the recipe again. The operator's log has the exception.

  - name: kubetron-runs
    rules:
      - alert: KubetronRunFailed
        # For an hour only, since a failed recipe stays until somebody deletes it.
        expr: |
          max by (recipe_namespace, recipe, reason) (last_over_time(kubetron_run_phase{phase="Failed"}[2m]))
          and on (recipe_namespace, recipe)
          time() - last_over_time(kubetron_run_end_timestamp_seconds[2m]) < 3600
        labels: &critical
          severity: critical
          namespace: "{{ $labels.recipe_namespace }}"  # Alertmanager routes to teams by this one
        annotations:
          summary: "{{ $labels.recipe_namespace }}/{{ $labels.recipe }} has failed with {{ $labels.reason }}"
          description: Mend what status.message names, then raise spec.attempt.

      - alert: KubetronRunLossNotFinite
        # Only NaN differs from itself.
        expr: |
          group by (recipe_namespace, recipe) (
            last_over_time(kubetron_run_loss[2m]) != last_over_time(kubetron_run_loss[2m])
          )
          and on (recipe_namespace, recipe) last_over_time(kubetron_run_phase{phase="Running"}[2m])
        for: 5m
        labels: *critical
        annotations:
          summary: "{{ $labels.recipe_namespace }}/{{ $labels.recipe }} trains on with a loss that is not finite"
          description: It holds its devices and learns nothing. Suspend it, and read metrics.jsonl.

      - alert: KubetronRunRecoveringTooLong
        expr: max by (recipe_namespace, recipe) (last_over_time(kubetron_run_phase{phase="Recovering"}[2m]))
        for: 30m
        labels: *critical
        annotations:
          summary: "{{ $labels.recipe_namespace }}/{{ $labels.recipe }} has been recovering for 30 minutes"
          description: Its other pods hold their devices meanwhile. status.message says what it waits for.

      - alert: KubetronRunStalled
        expr: |
          max by (recipe_namespace, recipe) (last_over_time(kubetron_run_progress_age_seconds[2m]))
          > max by (recipe_namespace, recipe) (last_over_time(kubetron_run_stall_limit_seconds[2m])) + 600
        labels: &warning
          severity: warning
          namespace: "{{ $labels.recipe_namespace }}"
        annotations:
          summary: >-
            {{ $labels.recipe_namespace }}/{{ $labels.recipe }} has reported no progress for
            {{ $value | humanizeDuration }}
          description: >-
            Its launcher should have restarted it by now, unless it saves. Read the log of pod 0.

      - alert: KubetronRunCheckpointTooOld
        expr: |
          max by (recipe_namespace, recipe) (last_over_time(kubetron_run_unsaved_seconds[2m]))
          > (
            max by (recipe_namespace, recipe) (last_over_time(kubetron_run_checkpoint_interval_seconds[2m])) * 2 + 1800
            or group by (recipe_namespace, recipe) (last_over_time(kubetron_run_unsaved_seconds[2m])) * 4 * 3600
          )
        labels: *warning
        annotations:
          summary: >-
            {{ $labels.recipe_namespace }}/{{ $labels.recipe }} has trained for {{ $value | humanizeDuration }}
            with no new checkpoint
          description: A fault would lose all of that. Check the volume, and checkpoint.everyMinutes.

      - alert: KubetronRunCopyBehind
        # A store that is slow has two hours, and one that fails a quarter of an hour.
        expr: |
          max by (recipe_namespace, recipe) (last_over_time(kubetron_run_copy_lag_seconds[2m])) > 6300
          or max by (recipe_namespace, recipe) (last_over_time(kubetron_run_copy_failing[2m])) > 0
        for: 15m
        labels: *warning
        annotations:
          summary: "{{ $labels.recipe_namespace }}/{{ $labels.recipe }} is not getting its checkpoints to checkpoint.copyTo"
          description: The loss of its volume would take it back to status.copy.step. status.copy.error says why.

      - alert: KubetronRunRestarting
        # Not increase(), which extrapolates and counts each pod's series apart.
        expr: |
          max by (recipe_namespace, recipe) (last_over_time(kubetron_run_restarts_total[2m]))
          - min by (recipe_namespace, recipe) (min_over_time(kubetron_run_restarts_total[1h]))
          >= 3
        labels: *warning
        annotations:
          summary: "{{ $labels.recipe_namespace }}/{{ $labels.recipe }} has restarted {{ $value }} times in an hour"
          description: status.restarts has the causes, and the rank and node of the last.

      - alert: KubetronRunLowGoodput
        # A young run's share is mostly its start.
        expr: |
          max by (recipe_namespace, recipe) (last_over_time(kubetron_run_goodput_ratio[2m])) < 0.8
          and on (recipe_namespace, recipe) last_over_time(kubetron_run_held_seconds_total[2m]) > 6 * 3600
          and on (recipe_namespace, recipe) last_over_time(kubetron_run_devices[2m]) > 0
        for: 30m
        labels: *warning
        annotations:
          summary: >-
            {{ $labels.recipe_namespace }}/{{ $labels.recipe }} has spent only {{ $value | humanizePercentage }}
            of its time on steps that are kept
          description: The rest went into starts, lost steps, evaluations and waits for a save.

      - alert: KubetronRunSlowedDown
        expr: |
          max by (recipe_namespace, recipe) (last_over_time(kubetron_run_tokens_per_second[2m]))
          / max by (recipe_namespace, recipe) (quantile_over_time(0.5, kubetron_run_tokens_per_second[6h]))
          < 0.75
        for: 15m
        labels: *warning
        annotations:
          summary: >-
            {{ $labels.recipe_namespace }}/{{ $labels.recipe }} trains at {{ $value | humanizePercentage }}
            of its usual speed
          description: status.warnings names a slow rank, and status.placement shows where a replaced pod went.

      - alert: KubetronRunNotStarting
        expr: max by (recipe_namespace, recipe) (last_over_time(kubetron_run_phase{phase=~"Pending|Starting"}[2m]))
        for: 1h
        labels: *warning
        annotations:
          summary: "{{ $labels.recipe_namespace }}/{{ $labels.recipe }} has not begun to train in an hour"
          description: It may hold devices meanwhile. status.message says what is in the way.

      - alert: KubetronRunExportBlocked
        expr: |
          max by (recipe_namespace, recipe) (last_over_time(kubetron_run_phase{phase="Exporting", reason!="Exporting"}[2m]))
        for: 1h
        labels: *warning
        annotations:
          summary: "{{ $labels.recipe_namespace }}/{{ $labels.recipe }} has waited an hour for its export to start"
          description: It has trained, and holds no device. status.message says what is in the way.

      - alert: KubetronRunQueuedTooLong
        expr: max by (recipe_namespace, recipe) (last_over_time(kubetron_run_phase{phase="Queued"}[2m]))
        for: 6h
        labels: *warning
        annotations:
          summary: "{{ $labels.recipe_namespace }}/{{ $labels.recipe }} has been queued for six hours"
          description: status.message says how many nodes are missing, or who is ahead of it.
