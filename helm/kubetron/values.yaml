# values.schema.json describes every value.

# The operator's image. An empty tag means the chart's appVersion.
image:
  repository: kubetron-operator
  tag: ""
  pullPolicy: IfNotPresent

# The image that trains, for recipes that name none.
trainerImage:
  repository: kubetron-trainer
  tag: ""

# The TrainingProfile named `default`: how recipes run in this cluster, unless they say otherwise.
profile:
  # The network's levels, widest first: ready-made ones (gke, eks, eks-4-layers, coreweave,
  # coreweave-backend, topograph, topograph-0.5, nvlink), your own, or both.
  topology: []
  # topology: gke
  # topology: [eks, nvlink]
  # topology:
  #   - {name: spine, nodeLabel: example.com/spine}
  #   - {name: leaf, nodeLabel: example.com/rack}
  defaults: {}
  # defaults:
  #   resources: {device: H100, devicesPerNode: 8}
  #   storage: {storageClassName: shared, size: 2Ti}
  #   env: [{name: NCCL_DEBUG, value: WARN}]
  # How runs ask the cluster autoscaler for nodes, where it takes ProvisioningRequests. `none` makes none.
  # provisioning: {className: queued-provisioning.gke.io}
  # What recipes may choose besides. A list that is left out limits nothing.
  # allowed:
  #   priorityClasses: [nightly]
  #   placers: [kubetron]
  #   images: ["registry.example.com/*"]
  #   podTemplate: [spec.tolerations, spec.containers.resources]

# The namespaces whose recipes run, and the only ones where the operator may write. Empty means all.
watchNamespaces: []

# The namespaces where no recipe runs and the operator may not write, unless watchNamespaces names them.
protectedNamespaces: [kube-system, kube-public, kube-node-lease]

# Has the API server keep the operator's token out of those, and to Kubetron's own objects. From Kubernetes 1.30.
admissionPolicy:
  enabled: true

# Checks recipes and profiles at `kubectl apply`. It needs no cert-manager, and admits all while it is away.
webhook:
  enabled: true
  # The API server must be able to reach the operator's pods on it.
  port: 9443
  namespaceSelector: {}

# For each run: only its own pods, and the operator, may connect to its pods.
networkPolicy:
  enabled: true

# Lets those who have Kubernetes' view, edit and admin roles do the same with recipes.
rbac:
  aggregate: true
  # The groups that may read the TrainingProfiles, but for those whose env holds a token.
  profileReaders: ["system:authenticated"]

# The operator always serves /metrics. These add objects for Prometheus Operator and Grafana, which select them
# by their labels.
monitoring:
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
    # Names of alerts in files/alerts.yaml to leave out.
    without: []
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# The least time between two writes of a run's status that bring only progress.
progressSeconds: 30

# The operator's log.
logging:
  format: json
  level: info

# The rest is for the operator's pod. Settings for the trainers' pods go in profile.defaults.podTemplate.
# One replica writes; the others stand by, and answer the webhook.
replicas: 2
priorityClassName: ""
resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 1Gi
imagePullSecrets: []
nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}
# For an API server that cannot reach the pods' network. httpPort and webhook.port must then be free on the nodes.
hostNetwork: false
# Probes and metrics.
httpPort: 8080
