apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kubetron.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubetron.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kubetron.name" . }}
  labels:
    {{- include "kubetron.labels" . | nindent 4 }}
rules:
  - apiGroups: [kubetron.dev]
    resources: [trainingrecipes, trainingprofiles]
    verbs: [get, list, watch]
  - apiGroups: [kubetron.dev]
    resources: [trainingrecipes/status]
    verbs: [update]
  # The three kinds of workload. Each is made and deleted whole, never edited.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, create, delete]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get, create, delete]
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [get, create, delete]
  # Every pod, to know what is free. Only a run's own are pinned, or deleted when their node is lost.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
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
    verbs: [get]
  # The order of the queue.
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list]
  # Why Kueue holds a run back.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list]
  # To see that a run's namespace is being deleted.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  # The frozen recipes, and the nodes promised to each run.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]
  # No delete: a claim holds checkpoints, and a Service goes with its recipe.
  - apiGroups: [""]
    resources: [services, persistentvolumeclaims]
    verbs: [get, create]
  # Read to say why a pod cannot start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "kubetron.name" . }}
  labels:
    {{- include "kubetron.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "kubetron.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kubetron.name" . }}
    namespace: {{ .Release.Namespace | quote }}
