# The chart's values for `make demo`: the images that hack/cluster.sh builds.
image:
  repository: localhost/kubetron-operator
  tag: dev
trainerImage:
  repository: localhost/kubetron-trainer
  tag: dev
