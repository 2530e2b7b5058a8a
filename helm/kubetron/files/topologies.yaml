# The ready-made values of profile.topology, widest level first. All call the narrowest switch `leaf`, so
# that a recipe's keepWithin means the same in every cluster.
gke:
  - {name: spine, nodeLabel: cloud.google.com/gce-topology-block}
  - {name: leaf, nodeLabel: cloud.google.com/gce-topology-subblock}
eks:
  - {name: core, nodeLabel: topology.k8s.aws/network-node-layer-1}
  - {name: spine, nodeLabel: topology.k8s.aws/network-node-layer-2}
  - {name: leaf, nodeLabel: topology.k8s.aws/network-node-layer-3}
eks-4-layers:  # B200 and B300 instances
  - {name: top, nodeLabel: topology.k8s.aws/network-node-layer-1}
  - {name: core, nodeLabel: topology.k8s.aws/network-node-layer-2}
  - {name: spine, nodeLabel: topology.k8s.aws/network-node-layer-3}
  - {name: leaf, nodeLabel: topology.k8s.aws/network-node-layer-4}
coreweave:
  - {name: core, nodeLabel: ib.coreweave.cloud/fabric}
  - {name: spine, nodeLabel: ib.coreweave.cloud/superpod}
  - {name: leaf, nodeLabel: ib.coreweave.cloud/leafgroup}
coreweave-backend:
  - {name: spine, nodeLabel: backend.coreweave.cloud/fabric}
  - {name: leaf, nodeLabel: backend.coreweave.cloud/leafgroup}
topograph:
  - {name: core, nodeLabel: fabric.topograph.run/tier-2}
  - {name: spine, nodeLabel: fabric.topograph.run/tier-1}
  - {name: leaf, nodeLabel: fabric.topograph.run/tier-0}
topograph-0.5:
  - {name: core, nodeLabel: network.topology.nvidia.com/core}
  - {name: spine, nodeLabel: network.topology.nvidia.com/spine}
  - {name: leaf, nodeLabel: network.topology.nvidia.com/leaf}
nvlink:
  - {name: nvlink, nodeLabel: nvidia.com/gpu.clique, nvlink: true}
