#!/usr/bin/env bash
# Starts a fresh cluster, installs the chart, applies an example and follows it to its end.
source "$(dirname "$0")/lib.sh"
cd "$ROOT"

export KUBETRON_CLUSTER=demo
RECIPE=tiny-llama
PATIENCE_SECONDS=1200

kube() { hack/cluster.sh run kubectl "$@"; }

recipe_field() { kube get trainingrecipe "$RECIPE" --output "jsonpath=$1"; }

start_cluster() {
  hack/cluster.sh down
  hack/cluster.sh images
  hack/cluster.sh up 2
  hack/cluster.sh load
}

fail() {
  say "the end of the operator's log"
  kube --namespace kubetron logs deployment/kubetron --tail 20 >&2 || true
  kube get pods --all-namespaces >&2 || true
  how_to_look_around >&2
  die "$@"
}

install_chart() {
  say "installing the chart"
  hack/cluster.sh run helm install kubetron helm/kubetron --namespace kubetron --create-namespace \
    --values hack/demo-values.yaml --wait --timeout 3m >/dev/null || fail "the operator did not start"
}

# Several conditions often share one reason.
conditions() {
  recipe_field '{range .status.conditions[*]}{"\n"}{.reason}: {.message}{end}' | awk '!seen[$0]++'
}

is_refused() { [[ $(recipe_field '{.status.conditions[?(@.type=="Validated")].status}') == False ]]; }

row() { printf '%-10s %6s %10s %9s %6s\n' "$@"; }

# Prints the columns of `kubectl get ktr` whenever they change.
follow() {
  local started=$SECONDS state phase step loss restarts shown=
  row PHASE STEP LOSS RESTARTS AGE
  while ((SECONDS - started < PATIENCE_SECONDS)); do
    state=$(recipe_field '{.status.phase},{.status.progress.step},{.status.progress.loss},{.status.restarts.count}')
    IFS=, read -r phase step loss restarts <<<"$state"
    loss=${loss:0:6}
    if [[ $phase && $state != "$shown" ]]; then
      row "$phase" "${step:--}" "${loss:--}" "${restarts:-0}" "$((SECONDS - started))s"
      shown=$state
    fi
    case $phase in
      Succeeded) return ;;
      Pending) if is_refused; then fail "$RECIPE was refused:$(conditions)"; fi ;;
      Failed) fail "$RECIPE failed:$(conditions)" ;;
    esac
    sleep 2
  done
  fail "$RECIPE did not finish in $PATIENCE_SECONDS s:$(conditions)"
}

how_to_look_around() {
  cat <<END

The cluster is still running. To look around:

  export KUBETRON_CLUSTER=$KUBETRON_CLUSTER
  hack/cluster.sh run kubectl describe ktr $RECIPE
  hack/cluster.sh run kubectl --namespace kubetron logs deployment/kubetron
  hack/cluster.sh run bash    # a shell with kubectl and helm

To remove it: make demo-down
END
}

where_the_files_are() {
  local volume
  volume=$(kube get persistentvolumeclaims --output 'jsonpath={.items[0].spec.volumeName}')
  kube get persistentvolume "$volume" --output "jsonpath={.spec.hostPath.path}/default/$RECIPE"
}

start_cluster
install_chart
say "applying examples/$RECIPE.yaml"
kube apply --filename "examples/$RECIPE.yaml"
follow
say "$RECIPE succeeded; its checkpoints and metrics.jsonl are in $(where_the_files_are)"
how_to_look_around
