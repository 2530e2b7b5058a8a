{{- if (.Values.webhook).enabled }}
{{- /* The operator fills in the Secret's data and each caBundle. Nothing here is random or looked up. */}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kubetron.localMetadata" (list . "-webhook") | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kubetron.localMetadata" (list . "") | nindent 2 }}
spec:
  selector:
    {{- include "kubetron.selectorLabels" . | nindent 4 }}
  ports:
    - name: webhook
      port: 443
      targetPort: webhook
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "kubetron.metadata" (list . "") | nindent 2 }}
webhooks:
  {{- range $kind := list "trainingrecipes" "trainingprofiles" }}
  - name: {{ $kind }}.kubetron.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # The controller checks again, so an operator that is away blocks nothing.
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      service:
        name: {{ include "kubetron.name" $ }}
        namespace: {{ $.Release.Namespace | quote }}
        path: /validate
        port: 443
    rules:
      - apiGroups: [kubetron.dev]
        apiVersions: [v1alpha1]
        resources: [{{ $kind }}]
        operations: [CREATE, UPDATE]
        scope: "*"
    {{- if eq $kind "trainingprofiles" }}
    # In an upgrade the old operator would judge the chart's new profile, after Helm has deleted the old one.
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [kubetron]}
    {{- else if $.Values.webhook.namespaceSelector }}
    namespaceSelector:
      {{- toYaml $.Values.webhook.namespaceSelector | nindent 6 }}
    {{- end }}
  {{- end }}
{{- end }}
