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
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # To see that a run's namespace is being deleted.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  # The frozen recipes.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, delete]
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
