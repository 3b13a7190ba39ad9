{{/* What the coordinator's pod and the trainers' have in common. */}}

{{/* Takes the context, and the values of the daemon or the trainers. */}}
{{- define "evictd.podSettings" -}}
{{- $root := first . -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  {{- toYaml $root.Values.podSecurityContext | nindent 2 }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- $settings := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{- range $key, $value := $settings }}
{{- if $value }}
{{ toYaml (dict $key $value) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the same. */}}
{{- define "evictd.image" -}}
{{- $image := (last .).image -}}
{{- $name := printf "%s:%s" $image.repository ($image.tag | default (first .).Chart.AppVersion) -}}
image: {{ compact (list $name $image.digest) | join "@" | quote }}
{{- with $image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}

{{- define "evictd.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
