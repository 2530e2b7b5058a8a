{{- if and (.Values.webhook).enabled (eq (int (.Values.webhook).port) (int (.Values.httpPort | default 8080))) }}
  {{- fail "webhook.port: httpPort has the same number; change one of them" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kubetron.localMetadata" (list . "") | nindent 2 }}
  annotations:
    {{- /* Argo CD leaves hooks out of its diff, and would not sync a change of the profile alone. */}}
    kubetron.dev/profile-checksum: {{ include (print .Template.BasePath "/profile.yaml") . | sha256sum | quote }}
spec:
  replicas: {{ hasKey .Values "replicas" | ternary .Values.replicas 1 }}
  # A new replica is ready before an old one leaves, so an image that cannot start takes nothing down.
  strategy:
    type: RollingUpdate
    {{- if .Values.hostNetwork }}
    # But a node has room for only one replica's ports, and there may be no other node.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "kubetron.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "kubetron.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      serviceAccountName: {{ include "kubetron.name" . }}-operator
      {{- include "kubetron.podFields" . | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "kubetron.selectorLabels" . | nindent 14 }}
      containers:
        - name: operator
          {{- include "kubetron.containerFields" . | nindent 10 }}
          args:
            - --identity=$(POD_ID)
            {{- include "kubetron.commonArgs" . | nindent 12 }}
            - --health=http://0.0.0.0:{{ .Values.httpPort | default 8080 }}/healthz
            {{- range .Values.watchNamespaces }}
            - --watch={{ . }}
            {{- end }}
            {{- range include "kubetron.protectedNamespaces" . | fromJsonArray }}
            - --protect={{ . }}
            {{- end }}
            {{- if .Values.hostNetwork }}
            - --host-network
            {{- end }}
            {{- if (.Values.webhook).enabled }}
            - --webhook-port={{ .Values.webhook.port }}
            {{- end }}
            {{- if (.Values.networkPolicy).enabled }}
            - --network-policies
            {{- end }}
            {{- with .Values.progressSeconds }}
            - --progress-seconds={{ . }}
            {{- end }}
          env:
            # kopf reads it too. Without it kopf names itself after the user, who has no passwd entry.
            - name: POD_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            # glibc would give each thread a heap of its own, and each would keep the largest list that it read.
            - name: MALLOC_ARENA_MAX
              value: "2"
          ports:
            - name: http
              containerPort: {{ .Values.httpPort | default 8080 }}
            {{- if (.Values.webhook).enabled }}
            - name: webhook
              containerPort: {{ .Values.webhook.port }}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 16Mi}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kubetron.localMetadata" (list . "") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kubetron.selectorLabels" . | nindent 6 }}
{{- end }}
