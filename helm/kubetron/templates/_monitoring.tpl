{{/* Takes a list: the values of one monitoring object, and the root. The user's labels win over the chart's. */}}
{{- define "kubetron.monitoringMetadata" -}}
{{- $root := last . -}}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (dict) ((first .).labels | default dict) (include "kubetron.labels" $root | fromYaml) | toYaml | nindent 2 }}
{{- end }}
