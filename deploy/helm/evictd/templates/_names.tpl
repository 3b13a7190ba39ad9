{{/* Every name and selector holds the release's name, so that releases in one namespace do not cross. */}}

{{- define "evictd.name" -}}
{{ .Values.fullnameOverride | default (printf "%s-evictd" .Release.Name) }}
{{- end }}

{{- define "evictd.clientSecret" -}}
{{ .Values.credentials.clientSecret | default (printf "%s-client" (include "evictd.name" .)) }}
{{- end }}

{{- define "evictd.serverSecret" -}}
{{ .Values.credentials.serverSecret | default (printf "%s-server" (include "evictd.name" .)) }}
{{- end }}

{{- define "evictd.releaseLabels" -}}
app.kubernetes.io/instance: {{ quote .Release.Name }}
app.kubernetes.io/part-of: evictd
{{- end }}

{{- define "evictd.labels" -}}
app.kubernetes.io/name: evictd
{{ include "evictd.releaseLabels" . }}
{{- end }}

{{- define "evictd.trainerLabels" -}}
app.kubernetes.io/name: {{ eq .Values.mode "sidecar" | ternary "train" "trainers" }}
{{ include "evictd.releaseLabels" . }}
{{- end }}
