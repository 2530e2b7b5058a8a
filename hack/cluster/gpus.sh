# shellcheck shell=bash
# Pretend GPUs: the scheduler and the kubelet count them, and a container that asks for one gets no device.

GPUS_PER_NODE=8

advertise_gpus() {
  local workers gpus="{\"nvidia.com/gpu\": \"$GPUS_PER_NODE\"}"
  mapfile -t workers < <(worker_nodes)
  ((${#workers[@]})) || return 0
  kube wait "${workers[@]}" --for condition=Ready --timeout 120s >/dev/null
  kube patch "${workers[@]}" --subresource status \
    --patch "{\"status\": {\"capacity\": $gpus, \"allocatable\": $gpus}}" >/dev/null
}
