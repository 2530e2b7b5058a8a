{{/*
The levels of profile.topology as a JSON array, with each ready-made name replaced by its own.
It refuses what the operator would, since a bad default profile would stop every new recipe.
*/}}
{{- define "kubetron.topology" -}}
{{- $readyMade := .Files.Get "files/topologies.yaml" | fromYaml }}
{{- $given := .Values.profile.topology | default list }}
{{- $levels := list }}
{{- range $item := kindIs "string" $given | ternary (list $given) $given }}
  {{- if not (kindIs "string" $item) }}
    {{- $levels = append $levels $item }}
  {{- else if hasKey $readyMade $item }}
    {{- $levels = concat $levels (get $readyMade $item) }}
  {{- else }}
    {{- fail (printf "profile.topology: %s is not ready-made; there are %s" $item (keys $readyMade | sortAlpha | join ", ")) }}
  {{- end }}
{{- end }}
{{- $names := list "cluster" "node" }}
{{- $labels := list }}
{{- $wider := dict }}
{{- range $level := $levels }}
  {{- if has $level.name $names }}
    {{- fail (printf "profile.topology: the name %s is taken; give each level its own, other than cluster and node" $level.name) }}
  {{- else if has $level.nodeLabel $labels }}
    {{- fail (printf "profile.topology: two levels read %s; keep one" $level.nodeLabel) }}
  {{- else if and $wider.nvlink (not $level.nvlink) }}
    {{- fail (printf "profile.topology: %s lies inside %s, which is NVLink; list the levels widest first" $level.name $wider.name) }}
  {{- end }}
  {{- $names = append $names $level.name }}
  {{- $labels = append $labels $level.nodeLabel }}
  {{- $wider = $level }}
{{- end }}
{{- if gt (len $levels) 8 }}
  {{- fail (printf "profile.topology: it has %d levels; keep 8 at most" (len $levels)) }}
{{- end }}
{{- toJson $levels }}
{{- end }}
