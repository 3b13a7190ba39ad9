{{- define "evictd.fromPrometheus" -}}
- from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.networkPolicy.prometheusNamespace }}}
  ports:
    - port: 9451  # not by name: network plugins need not look for names in init containers
{{- end }}

{{- define "evictd.fromTrainers" -}}
- from:
    - podSelector:
        matchLabels:
          {{- include "evictd.trainerLabels" . | nindent 10 }}
{{- end }}

{{- if and .Values.networkPolicy.enabled (ne .Values.mode "none") }}
{{- $sidecar := eq .Values.mode "sidecar" }}
{{- if not $sidecar }}
# The coordinator hears from its trainers and from Prometheus, and calls no one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "evictd.name" . | quote }}
  labels:
    {{- include "evictd.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "evictd.labels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- include "evictd.fromTrainers" . | nindent 4 }}
      ports:
        - port: 7451
    {{- include "evictd.fromPrometheus" . | nindent 4 }}
{{- end }}
{{- if .Values.trainers.enabled }}
---
{{- if $sidecar }}
# Nothing comes into the pod but scrapes.
{{- else }}
# Trainers hear only from each other, on any port: gloo and NCCL choose theirs at random.
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- include "evictd.trainerLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "evictd.trainerLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- include ($sidecar | ternary "evictd.fromPrometheus" "evictd.fromTrainers") . | nindent 4 }}
{{- end }}
{{- end }}
