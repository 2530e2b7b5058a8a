{{- /*
Takes the Jobs away from the runs that are left, since one would block the deletion of its namespace.
It runs once the operator has lost its roles, which would otherwise make them again.
*/}}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{- $first := merge (dict "helm.sh/hook-weight" "-1") $hook }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kubetron.localMetadata" (list . "-uninstall") | nindent 2 }}
  annotations:
    {{- toYaml $first | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kubetron.metadata" (list . "-uninstall") | nindent 2 }}
  annotations:
    {{- toYaml $first | nindent 4 }}
rules:
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [{{ include "kubetron.name" . }}]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, delete]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [list, delete]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [list, delete]
  # Some clusters let only those who may delete a pod change its owners.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch, delete]
{{- /* Everywhere: a namespace that was once watched may still hold Jobs. */}}
{{- include "kubetron.bindings" (dict "root" . "role" "-uninstall" "account" "-uninstall" "annotations" $first) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "kubetron.localMetadata" (list . "-uninstall") | nindent 2 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 120
  template:
    metadata:
      {{- /* Outside any mesh, whose proxy would keep the pod running and the uninstall waiting. */}}
      labels:
        {{- .Values.podLabels | default dict | merge (dict "sidecar.istio.io/inject" "false" "istio.io/dataplane-mode" "none") | toYaml | nindent 8 }}
      annotations:
        {{- .Values.podAnnotations | default dict | merge (dict "linkerd.io/inject" "disabled") | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "kubetron.name" . }}-uninstall
      restartPolicy: Never
      {{- include "kubetron.podFields" . | nindent 6 }}
      containers:
        - name: uninstall
          {{- include "kubetron.containerFields" . | nindent 10 }}
          command: [python, -m, kubetron.controller.uninstall]
          args:
            {{- include "kubetron.commonArgs" . | nindent 12 }}
