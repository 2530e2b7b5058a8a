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
