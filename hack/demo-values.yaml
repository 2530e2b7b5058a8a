# The chart's values for `make demo`: the images that hack/cluster.sh builds.
image:
  repository: localhost/kubetron-operator
  tag: dev
trainerImage:
  repository: localhost/kubetron-trainer
  tag: dev
profile:
  defaults:
    podTemplate:
      spec:
        # Both pods would fit on one node, and the demo is to show training across two.
        topologySpreadConstraints:
          - topologyKey: kubernetes.io/hostname
            maxSkew: 1
            whenUnsatisfiable: DoNotSchedule
            nodeTaintsPolicy: Honor
            labelSelector:
              matchExpressions:
                - {key: batch.kubernetes.io/job-name, operator: Exists}
