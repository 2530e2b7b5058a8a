# shellcheck shell=bash
# Pretend GPUs: the scheduler and the kubelet count them, and a container that asks for one gets no device.

GPUS_PER_NODE=8

advertise_gpus() {
  local node gpus="{\"nvidia.com/gpu\": \"$GPUS_PER_NODE\"}"
  for node in $(kube get nodes --selector '!node-role.kubernetes.io/control-plane' --output name); do
    kube wait "$node" --for condition=Ready --timeout 120s >/dev/null
    kube patch "$node" --subresource status \
      --patch "{\"status\": {\"capacity\": $gpus, \"allocatable\": $gpus}}" >/dev/null
  done
}
