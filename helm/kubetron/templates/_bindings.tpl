{{/*
Binds the ClusterRole of a suffix to the ServiceAccount of another, in each of .namespaces or else everywhere.
Takes .root, .role, .account, .namespaces and, for a hook, .annotations.
*/}}
{{- define "kubetron.bindings" -}}
{{- range $namespace := .namespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $namespace | empty | ternary "ClusterRoleBinding" "RoleBinding" }}
metadata:
  {{- include "kubetron.metadata" (list $.root $.role) | nindent 2 }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  {{- with $.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "kubetron.name" $.root }}{{ $.role }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kubetron.name" $.root }}{{ $.account }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
