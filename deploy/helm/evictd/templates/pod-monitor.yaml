{{- if .Values.monitoring.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "evictd.name" . | quote }}
  labels:
    {{- merge (dict) .Values.monitoring.labels (include "evictd.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "evictd.releaseLabels" . | nindent 6 }}
  podMetricsEndpoints:
    {{- (include "evictd.file" (list . "pod-monitor.yaml") | fromYaml).spec.podMetricsEndpoints | toYaml | nindent 4 }}
{{- end }}
