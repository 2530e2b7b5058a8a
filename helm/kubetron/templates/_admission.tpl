{{/* Not empty if the admission policies are wanted, and the cluster serves them. */}}
{{- define "kubetron.hasAdmissionPolicy" -}}
{{- if and (.Values.admissionPolicy).enabled (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}true{{ end }}
{{- end }}

{{/* The namespaces in which no recipe runs, as JSON. */}}
{{- define "kubetron.protectedNamespaces" -}}
{{- $protected := .Values.protectedNamespaces | default list }}
{{- range .Values.watchNamespaces }}
  {{- $protected = without $protected . }}
{{- end }}
{{- toJson $protected }}
{{- end }}

{{/* A policy's resourceRules for every resource that the roles of the operator and the uninstall hook may write. */}}
{{- define "kubetron.writableResources" -}}
{{- $rules := list }}
{{- range $file := list "/rbac.yaml" "/uninstall.yaml" }}
  {{- range $document := include (print $.Template.BasePath $file) $ | splitList "\n---\n" }}
    {{- range (fromYaml $document).rules }}
      {{- if without .verbs "get" "list" "watch" }}
        {{- $rule := dict "apiGroups" .apiGroups "apiVersions" (list "*") "resources" .resources "operations" (list "*") }}
        {{- $rules = append $rules $rule }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- uniq $rules | toYaml }}
{{- end }}

{{/* Takes a list: the root, and the suffix of the policy's name. */}}
{{- define "kubetron.policyBinding" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "kubetron.metadata" . | nindent 2 }}
spec:
  policyName: {{ include "kubetron.name" (first .) }}{{ last . }}
  validationActions: [Deny]
{{- end }}
