{{- $aggregate := (.Values.rbac).aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kubetron.metadata" (list . "-view") | nindent 2 }}
    {{- if $aggregate }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- end }}
rules:
  - apiGroups: [kubetron.dev]
    resources: [trainingrecipes, trainingrecipes/status, trainingprofiles]
    verbs: [get, list, watch]
---
# Profiles are the platform team's, and the status is the operator's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kubetron.metadata" (list . "-edit") | nindent 2 }}
    {{- if $aggregate }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    {{- end }}
rules:
  - apiGroups: [kubetron.dev]
    resources: [trainingrecipes]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- with (.Values.rbac).profileReaders }}
---
# Profiles are in no namespace, so no RoleBinding can let a tenant read them.
# The operator writes the rules, which leave out the profiles that hold a token.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kubetron.metadata" (list $ "-profile-reader") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "kubetron.metadata" (list $ "-profile-reader") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "kubetron.name" $ }}-profile-reader
subjects:
  {{- range . }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ quote . }}}
  {{- end }}
{{- end }}
