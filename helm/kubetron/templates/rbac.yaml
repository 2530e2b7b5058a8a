{{- /* Not `kubetron`: an operator of that name takes no lease, and must lose its roles before a replica starts. */ -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kubetron.localMetadata" (list . "-operator") | nindent 2 }}
---
# What the operator needs of the whole cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kubetron.metadata" (list . "") | nindent 2 }}
rules:
  - apiGroups: [kubetron.dev]
    resources: [trainingrecipes, trainingprofiles]
    verbs: [get, list, watch]
  # Every pod and node, to know what is free.
  - apiGroups: [""]
    resources: [pods, nodes]
    verbs: [get, list, watch]
  # GPUs that are offered by dynamic resource allocation, and those of them that are taken.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices, resourceclaims]
    verbs: [list, watch]
  # When a node was last heard from.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
  # Which nodes a claim can be mounted on, and whether it binds before its first pod.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get, list]
  # The overhead of a pod, which a quota counts.
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [get]
  # Whether a run's pods would be let in.
  - apiGroups: [""]
    resources: [resourcequotas, limitranges]
    verbs: [list, watch]
  # The order of the queue.
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list]
  # To see that a run's namespace is being deleted.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  # To let tenants read the profiles that hold no token.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [{{ include "kubetron.name" . }}-profile-reader]
    verbs: [get, update]
  {{- if (.Values.webhook).enabled }}
  # To publish its certificate.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [{{ include "kubetron.name" . }}]
    verbs: [get, update]
  {{- end }}
{{- include "kubetron.bindings" (dict "root" . "role" "" "account" "-operator") }}
---
# What it needs in the namespaces that it watches.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kubetron.metadata" (list . "-runs") | nindent 2 }}
rules:
  - apiGroups: [kubetron.dev]
    resources: [trainingrecipes/status]
    verbs: [update]
  # For ttlSecondsAfterFinished.
  - apiGroups: [kubetron.dev]
    resources: [trainingrecipes]
    verbs: [delete]
  # The kinds of workload. Each is made and deleted whole, never edited.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainingruntimes]
    verbs: [get, list, create, delete]
  # A TrainJob keeps its runtime until it has gone itself, which some clusters allow only with this.
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainingruntimes/finalizers]
    verbs: [update]
  # What other schedulers need beside a workload, made before it and deleted after it.
  - apiGroups: [scheduling.volcano.sh, scheduling.run.ai]
    resources: [podgroups]
    verbs: [get, list, create, delete]
  # The IMEX channel of a run on GB200 or GB300.
  - apiGroups: [resource.nvidia.com]
    resources: [computedomains]
    verbs: [get, list, create, delete]
  # To ask the cluster autoscaler for a run's nodes.
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [provisioningrequests]
    verbs: [list, watch, create, delete]
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [create, delete]
  # A run's pods are pinned, and deleted when their node is lost. One is created only as a dry run.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch, delete]
  # Why Kueue holds a run back.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list]
  # The frozen recipes, and the nodes promised to each run.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]
  # No delete: they go with their recipe.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create]
  # A claim is patched to expand it, and deleted only if it holds nothing and its recipe has gone.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, create, patch, delete]
  {{- if (.Values.networkPolicy).enabled }}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, create]
  {{- end }}
  # Read to say why a pod cannot start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
{{- include "kubetron.bindings" (dict "root" . "role" "-runs" "account" "-operator" "namespaces" .Values.watchNamespaces) }}
---
# What it needs in its own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kubetron.metadata" (list . "-home") | nindent 2 }}
rules:
  # `create` cannot be limited by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "kubetron.name" . }}]
    verbs: [update]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "kubetron.name" . }}-webhook]
    verbs: [get, update]
{{- include "kubetron.bindings" (dict "root" . "role" "-home" "account" "-operator" "namespaces" (list .Release.Namespace)) }}
