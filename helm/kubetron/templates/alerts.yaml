{{- with (.Values.monitoring).alerts }}
{{- if .enabled }}
{{- $without := .without | default list }}
{{- $groups := ($.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $names := list }}
{{- range $group := $groups }}
  {{- $kept := list }}
  {{- range $group.rules }}
    {{- $names = append $names .alert }}
    {{- if not (has .alert $without) }}
      {{- $kept = append $kept . }}
    {{- end }}
  {{- end }}
  {{- $_ := set $group "rules" $kept }}
{{- end }}
{{- range $without }}
  {{- if not (has . $names) }}
    {{- fail (printf "monitoring.alerts.without: no alert is named %s; there are %s" . (join ", " $names)) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kubetron.name" $ }}
  {{- include "kubetron.monitoringMetadata" (list . $) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}
