{{- if eq .Values.mode "coordinator" }}
{{- $name := include "evictd.name" . | quote }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "evictd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "evictd.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7451}
---
# A StatefulSet never runs two copies of a pod, and two coordinators would each grant the whole ceiling.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels:
    {{- include "evictd.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels:
      {{- include "evictd.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "evictd.labels" . | nindent 8 }}
        {{- with .Values.daemon.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- $annotations := .Values.daemon.podAnnotations | default dict | deepCopy }}
      {{- /* The daemon reads these only at its start, so a change must replace the pod. */}}
      {{- with pick .Values.config "observe" "job" "log_format" }}
      {{- $_ := set $annotations "evictd/restart-settings" (toJson .) }}
      {{- end }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "evictd.podSettings" (list . .Values.daemon) | nindent 6 }}

      containers:
        {{- include "evictd.container" . | nindent 8 }}

      volumes:
        {{- include "evictd.volumes" . | nindent 8 }}
{{- end }}
