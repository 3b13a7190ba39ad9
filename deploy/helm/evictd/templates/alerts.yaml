{{- if .Values.monitoring.alerts.enabled }}
{{- $alerts := .Values.monitoring.alerts }}
{{- $spec := include "evictd.file" (list . "alerts.yml") | fromYaml }}
{{- /* Narrow every selector to this job, or each release would fire for all the others too. */}}
{{- $selector := `\b(evictd_\w+|process_\w+|up)\b(?:\{([^}]*)\})?` }}
{{- $narrowed := printf `${1}{job="%s/%s",${2}}` .Release.Namespace .Release.Name }}
{{- range $spec.groups }}
  {{- range $rule := .rules }}
    {{- $_ := regexReplaceAll $selector $rule.expr $narrowed | replace ",}" "}" | set $rule "expr" }}
    {{- $_ := merge (dict) $alerts.labels $rule.labels | set $rule "labels" }}
    {{- with $alerts.runbookUrl }}
      {{- $link := replace "docs/runbook.md" . $rule.annotations.runbook }}
      {{- $_ := mergeOverwrite $rule.annotations (dict "runbook" $link "runbook_url" $link) }}
    {{- end }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "evictd.name" . | quote }}
  labels:
    {{- merge (dict) .Values.monitoring.labels (include "evictd.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
