{{/* Every object is named "kubetron", whatever the release: a cluster has room for one operator. */}}
{{- define "kubetron.name" -}}
kubetron
{{- end }}

{{- define "kubetron.selectorLabels" -}}
app.kubernetes.io/name: kubetron
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "kubetron.labels" -}}
{{ include "kubetron.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | quote }}
{{- end }}

{{/* Takes a list: the values of an image, and the chart. */}}
{{- define "kubetron.image" -}}
{{- $image := first . -}}
{{ $image.repository }}:{{ $image.tag | default (last .).AppVersion }}
{{- end }}

{{/* The metadata of one of the chart's objects. Takes a list: the root, and a suffix for the name. */}}
{{- define "kubetron.metadata" -}}
name: {{ include "kubetron.name" (first .) }}{{ last . }}
labels:
  {{- include "kubetron.labels" (first .) | nindent 2 }}
{{- end }}

{{/* The same, for an object in the release's namespace. */}}
{{- define "kubetron.localMetadata" -}}
namespace: {{ (first .).Release.Namespace | quote }}
{{ include "kubetron.metadata" . }}
{{- end }}
