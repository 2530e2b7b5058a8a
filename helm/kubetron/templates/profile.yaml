{{- $defaults := deepCopy (.Values.profile.defaults | default dict) }}
{{- $_ := set $defaults "image" ($defaults.image | default (include "kubetron.image" (list .Values.trainerImage .Chart))) }}

{{- $crd := .Files.Get "files/crds/trainingprofiles.yaml" | fromYaml }}
{{- $schema := (first $crd.spec.versions).schema.openAPIV3Schema.properties.spec }}
{{- $spec := set (pick .Values.profile "namespaces" "allowed" "provisioning") "defaults" $defaults }}
{{- include "kubetron.check" (dict "value" $spec "schema" $schema "path" "profile") }}
{{- if dig "podTemplate" "spec" "priorityClassName" "" $defaults | toString | hasPrefix "system-" }}
  {{- fail "profile.defaults.podTemplate.spec.priorityClassName: that class is for the cluster's own pods; name one that is meant for workloads" }}
{{- end }}
{{- if dig "storage" "path" "" $defaults }}
  {{- fail "profile.defaults.storage.path: every run would share that folder; set it in each recipe, or not at all" }}
{{- end -}}

apiVersion: kubetron.dev/v1alpha1
kind: TrainingProfile
metadata:
  name: default
  labels:
    {{- include "kubetron.labels" . | nindent 4 }}
  annotations:
    {{- /* Helm looks up the kind of every ordinary object before it makes any, the CRD included. */}}
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- with include "kubetron.topology" . | fromJsonArray }}
  topology:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- toYaml $spec | nindent 2 }}
