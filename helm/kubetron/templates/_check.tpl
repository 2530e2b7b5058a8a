{{/*
Fails unless .value has the field names and types that the CRD's .schema gives. .path names it in the message.
The API server would drop a misspelt field, or refuse it only after Helm had deleted the old profile.
*/}}
{{- define "kubetron.check" -}}
{{- $types := dict "map" "object" "slice" "array" "string" "string" "bool" "boolean" "invalid" "null" }}
{{- $found := get $types (kindOf .value) | default "number" }}
{{- $wanted := .schema.type | default $found | replace "integer" "number" }}
{{- if ne $found $wanted }}
  {{- fail (printf "%s: expected %s, got %s" .path .schema.type $found) }}
{{- else if and .schema.enum (not (has .value .schema.enum)) }}
  {{- fail (printf "%s: expected one of %s, got %v" .path (join ", " .schema.enum) .value) }}
{{- else if .schema.items }}
  {{- range $index, $item := .value }}
    {{- include "kubetron.check" (dict "value" $item "schema" $.schema.items "path" (printf "%s[%d]" $.path $index)) }}
  {{- end }}
{{- else if .schema.properties }}
  {{- range $name, $field := .value }}
    {{- $path := printf "%s.%s" $.path $name }}
    {{- if hasKey $.schema.properties $name }}
      {{- include "kubetron.check" (dict "value" $field "schema" (get $.schema.properties $name) "path" $path) }}
    {{- else if not (get $.schema "x-kubernetes-preserve-unknown-fields") }}
      {{- fail (printf "%s: no such field; there are %s" $path (keys $.schema.properties | sortAlpha | join ", ")) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
