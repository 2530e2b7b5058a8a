{{/* What the operator's pods and the uninstall hook's have in common. */}}
{{- define "kubetron.podFields" -}}
securityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $.Values $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kubetron.containerFields" -}}
image: {{ include "kubetron.image" (list .Values.image .Chart) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- with .Values.resources }}
resources:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "kubetron.commonArgs" -}}
- --namespace={{ .Release.Namespace }}
- --log-format={{ (.Values.logging).format | default "json" }}
- --log-level={{ (.Values.logging).level | default "info" }}
{{- end }}
