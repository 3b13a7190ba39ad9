{{/* The parts of a trainer's container. */}}

{{- define "evictd.trainerEnv" -}}
{{- $sidecar := eq .Values.mode "sidecar" -}}
- {name: EVICTD_ADDRESS, value: "{{ $sidecar | ternary "127.0.0.1" (include "evictd.name" .) }}:7451"}
{{- if not $sidecar }}
- {name: EVICTD_TLS_CA, value: /run/evictd/client/ca.crt}
- {name: EVICTD_TOKEN_FILE, value: /run/evictd/client/token}
{{- end }}
- {name: EVICTD_REQUIRED, value: "1"}  # fail with the cause, rather than train without a budget
- {name: EVICTD_START_TIMEOUT, value: "{{ .Values.trainers.startTimeout | int | default ($sidecar | ternary 60 600) }}"}
{{- end }}

{{- define "evictd.trainerResources" -}}
{{- $trainers := .Values.trainers }}
{{- $needs := dict }}
{{- if int $trainers.gpus }}
{{- $_ := set $needs "limits" (dict $trainers.gpuResource (int $trainers.gpus)) }}
{{- end }}
{{- if and $trainers.spill.size (not $trainers.spill.storageClass) }}
{{- $_ := set $needs "requests" (dict "ephemeral-storage" $trainers.spill.size) }}
{{- end }}
{{- merge (deepCopy $trainers.resources) $needs | toYaml }}
{{- end }}

{{- define "evictd.spillVolume" -}}
{{- if .storageClass -}}
- name: spill
  ephemeral:
    volumeClaimTemplate:
      spec:
        accessModes: [ReadWriteOnce]
        storageClassName: {{ quote .storageClass }}
        resources:
          requests: {storage: {{ .size }}}
{{- else -}}
# A trainer cannot see this limit, and past it the kubelet evicts the pod. Keep it well over twice disk_target.
- name: spill
  emptyDir: {sizeLimit: {{ .size }}}
{{- end }}
{{- end }}
