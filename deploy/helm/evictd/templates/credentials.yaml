{{- if and (eq .Values.mode "coordinator") .Values.credentials.create }}
{{- $clientName := include "evictd.clientSecret" . }}
{{- $serverName := include "evictd.serverSecret" . }}
{{- /* Running trainers depend on what an earlier revision made. */}}
{{- $client := (lookup "v1" "Secret" .Release.Namespace $clientName).data }}
{{- $server := (lookup "v1" "Secret" .Release.Namespace $serverName).data }}
{{- if not (and $client $server) }}
  {{- $host := include "evictd.name" . }}
  {{- $hosts := list $host (printf "%s.%s.svc" $host .Release.Namespace) "localhost" }}
  {{- $authority := genCA "evictd authority" 825 }}
  {{- $pair := genSignedCert "evictd" (list "127.0.0.1") $hosts 825 $authority }}
  {{- $client = dict "ca.crt" (b64enc $authority.Cert) "token" (randAlphaNum 48 | b64enc) }}
  {{- $server = dict "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) "operator-token" (randAlphaNum 48 | b64enc) }}
{{- end }}
{{- range list (list $clientName $client) (list $serverName $server) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ first . | quote }}
  labels:
    {{- include "evictd.labels" $ | nindent 4 }}
data:
  {{- last . | toYaml | nindent 2 }}
{{- end }}
{{- end }}
