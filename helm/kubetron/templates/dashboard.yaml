{{- with (.Values.monitoring).dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kubetron.name" $ }}-dashboard
  {{- include "kubetron.monitoringMetadata" (list . $) | nindent 2 }}
data:
  kubetron.json: |
    {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
