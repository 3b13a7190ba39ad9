{{- /* What values.schema.json cannot check, or cannot explain. This makes no object. */}}
{{- $values := .Values }}
{{- $name := include "evictd.name" . }}

{{- if eq $values.mode "none" }}
  {{- if or $values.monitoring.podMonitor.enabled $values.monitoring.alerts.enabled }}
    {{- fail "mode none has no job to watch; turn on monitoring.podMonitor and monitoring.alerts in each job's release" }}
  {{- end }}
{{- else }}
  {{- if not $values.config.memory_target }}
    {{- fail "config.memory_target is required; add, for example, --set config.memory_target=10GiB" }}
  {{- end }}
  {{- range list "listen" "metrics_listen" "state_file" "insecure" "tls_cert" "tls_key" "tls_client_ca" "token_file" "operator_token_file" }}
    {{- if hasKey $values.config . }}
      {{- fail (printf "config.%s cannot be set, since the chart lays out the daemon's ports and files; remove it" .) }}
    {{- end }}
  {{- end }}

  {{- /* Both name Services. A name that was cut to fit could be another release's. */}}
  {{- range list .Release.Name $name }}
    {{- if not (regexMatch "^[a-z]([a-z0-9-]*[a-z0-9])?$" .) }}
      {{- fail (printf "%q cannot name a Service; start with a letter, and use only a-z, 0-9 and -" .) }}
    {{- end }}
  {{- end }}
  {{- if eq (include "evictd.clientSecret" .) (include "evictd.serverSecret" .) }}
    {{- fail "credentials.clientSecret and serverSecret must differ, since trainers can read all of the first" }}
  {{- end }}
  {{- range $key, $_ := merge (dict) $values.daemon.podLabels $values.trainers.podLabels }}
    {{- if hasKey (include "evictd.labels" $ | fromYaml) $key }}
      {{- fail (printf "podLabels cannot set %s, by which the chart selects its pods" $key) }}
    {{- end }}
  {{- end }}
  {{- if and (eq $values.mode "coordinator") (gt (len $name) 52) }}
    {{- fail (printf "%q is longer than the 52 characters of a StatefulSet's name; shorten the release's name, or set fullnameOverride" $name) }}
  {{- end }}

  {{- if $values.trainers.enabled }}
    {{- $spill := $values.trainers.spill }}
    {{- if eq $name .Release.Name }}
      {{- fail "fullnameOverride must differ from the release's name, which the trainers take" }}
    {{- end }}
    {{- if and (eq $values.mode "sidecar") (gt (int $values.trainers.nodes) 1) }}
      {{- fail "a sidecar serves one pod; for several trainers.nodes, set mode to coordinator" }}
    {{- end }}
    {{- if and $spill.storageClass (not $spill.size) }}
      {{- fail "trainers.spill.storageClass needs trainers.spill.size, such as 100Gi" }}
    {{- end }}
    {{- if and $spill.size (not $spill.storageClass) (not $values.config.disk_target) }}
      {{- fail "the kubelet evicts a pod that outgrows trainers.spill.size; set config.disk_target, or trainers.spill.storageClass" }}
    {{- end }}
    {{- $files := divf (include "evictd.bytes" $values.config.disk_target) $values.trainers.nodes | mulf 2 }}
    {{- if and $spill.size (not $spill.storageClass) (gt $files (include "evictd.bytes" $spill.size | float64)) }}
      {{- fail "the kubelet evicts a pod that outgrows trainers.spill.size; make it over twice a node's part of config.disk_target" }}
    {{- end }}
    {{- range $values.trainers.env }}
      {{- if contains (printf "{name: %s," .name) (include "evictd.trainerEnv" $) }}
        {{- fail (printf "trainers.env cannot set %s, which the chart sets; for the timeout, use trainers.startTimeout" .name) }}
      {{- end }}
    {{- end }}
    {{- range $values.trainers.volumes }}
      {{- if has .name (list "scratch" "spill" "shared-memory" "evictd-client" "evictd-config" "evictd-state") }}
        {{- fail (printf "trainers.volumes cannot use the name %s, which the chart keeps for its own" .name) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
