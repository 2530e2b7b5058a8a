{{- with (.Values.monitoring).podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "kubetron.name" $ }}
  {{- include "kubetron.monitoringMetadata" (list . $) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kubetron.selectorLabels" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .interval | default "30s" }}
{{- end }}
{{- end }}
