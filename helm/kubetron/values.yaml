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
  defaults: {}
  # defaults:
  #   resources: {device: H100, devicesPerNode: 8}
  #   storage: {storageClassName: shared, size: 2Ti}
  #   env: [{name: NCCL_DEBUG, value: WARN}]

# The rest is for the operator's pod. Settings for the trainers' pods go in profile.defaults.podTemplate.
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
