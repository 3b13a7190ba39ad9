{{- if and (eq .Values.mode "coordinator") .Values.credentials.create }}
{{- $clientName := include "evictd.clientSecret" . }}
{{- $serverName := include "evictd.serverSecret" . }}
{{- $hasClient := lookup "v1" "Secret" .Release.Namespace $clientName | empty | not }}
{{- $hasServer := lookup "v1" "Secret" .Release.Namespace $serverName | empty | not }}
{{- if ne $hasClient $hasServer }}
  {{- fail (printf "only one of the Secrets %s and %s exists; bring the other, or delete it to get a new pair" $clientName $serverName) }}
{{- end }}
{{- if not $hasClient }}
{{- $host := include "evictd.name" . }}
{{- $hosts := list $host (printf "%s.%s.svc" $host .Release.Namespace) "localhost" }}
{{- $authority := genCA "evictd authority" 825 }}
{{- $pair := genSignedCert "evictd" (list "127.0.0.1") $hosts 825 $authority }}
{{- $client := dict "ca.crt" (b64enc $authority.Cert) "token" (randAlphaNum 48 | b64enc) }}
{{- $server := dict "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) "operator-token" (randAlphaNum 48 | b64enc) }}
{{- range list (list $clientName $client) (list $serverName $server) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ first . | quote }}
  labels:
    {{- include "evictd.labels" $ | nindent 4 }}
  annotations:
    # A hook is no part of a revision, so a rollback cannot bring a revoked token back.
    helm.sh/hook: pre-install,pre-upgrade
data:
  {{- last . | toYaml | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
