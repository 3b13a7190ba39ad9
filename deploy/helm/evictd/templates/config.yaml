{{- if ne .Values.mode "none" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "evictd.name" . | quote }}
  labels:
    {{- include "evictd.labels" . | nindent 4 }}
data:
  evictd.toml: {{ toToml .Values.config | quote }}
{{- end }}
