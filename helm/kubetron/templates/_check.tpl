{{/*
Fails unless .value has the fields, types and bounds that the CRD's .schema gives. .path names it in the message.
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
{{- else if eq $found "number" }}
  {{- $value := float64 .value }}
  {{- if and (eq .schema.type "integer") (ne $value (floor $value)) }}
    {{- fail (printf "%s: expected a whole number, got %v" .path .value) }}
  {{- else if and (hasKey .schema "minimum") (lt $value (float64 .schema.minimum)) }}
    {{- fail (printf "%s: expected at least %d, got %v" .path (int64 .schema.minimum) .value) }}
  {{- else if and (hasKey .schema "maximum") (gt $value (float64 .schema.maximum)) }}
    {{- fail (printf "%s: expected at most %d, got %v" .path (int64 .schema.maximum) .value) }}
  {{- end }}
{{- else if eq $found "string" }}
  {{- if lt (len .value) (int .schema.minLength) }}
    {{- fail (printf "%s: it is empty; give a value, or leave it out" .path) }}
  {{- else if and .schema.maxLength (gt (len .value) (int .schema.maxLength)) }}
    {{- fail (printf "%s: expected at most %d characters" .path (int .schema.maxLength)) }}
  {{- else if not (regexMatch (.schema.pattern | default "") .value) }}
    {{- fail (printf "%s: expected the form %s, got %q" .path .schema.pattern .value) }}
  {{- end }}
{{- else if .schema.items }}
  {{- range $index, $item := .value }}
    {{- include "kubetron.check" (dict "value" $item "schema" $.schema.items "path" (printf "%s[%d]" $.path $index)) }}
  {{- end }}
{{- else if .schema.properties }}
  {{- range .schema.required }}
    {{- if not (hasKey $.value .) }}
      {{- fail (printf "%s.%s: it is required" $.path .) }}
    {{- end }}
  {{- end }}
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
