{{- /*
Templates, because Helm never upgrades what is in a chart's crds/ folder.
They are kept on uninstall, because deleting a CRD deletes every recipe.
*/}}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $annotations := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false" }}
{{- $metadata := dict "annotations" $annotations "labels" (include "kubetron.labels" $ | fromYaml) }}
---
{{ merge ($.Files.Get $path | fromYaml) (dict "metadata" $metadata) | toYaml }}
{{- end }}
