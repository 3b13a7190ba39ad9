{{- if .Values.monitoring.dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboards" (include "evictd.name" .) | quote }}
  labels:
    {{- merge (dict) .Values.monitoring.dashboards.labels (include "evictd.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  # Grafana's sidecar puts the files of all ConfigMaps in one folder, so each name says whose it is.
  evictd.json: {{ include "evictd.file" (list . "evictd.json") | mustFromJson | toJson | quote }}
  evictd-fleet.json: {{ include "evictd.file" (list . "fleet.json") | mustFromJson | toJson | quote }}
{{- end }}
