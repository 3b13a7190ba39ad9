{{- if and (ne .Values.mode "none") .Values.trainers.enabled }}
{{- $trainers := .Values.trainers }}
{{- $sidecar := eq .Values.mode "sidecar" }}
{{- $name := .Release.Name }}
{{- $sharedMemory := $trainers.sharedMemory | default (gt (int $trainers.gpus) 0 | ternary "1Gi" "") }}
{{- if not $sidecar }}
# Gives pod 0 the name {{ $name }}-0.{{ $name }}, where torchrun's nodes meet.
apiVersion: v1
kind: Service
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "evictd.trainerLabels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "evictd.trainerLabels" . | nindent 4 }}
---
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "evictd.trainerLabels" . | nindent 4 }}
spec:
  {{- if $sidecar }}
  backoffLimit: 2
  {{- else }}
  completionMode: Indexed
  completions: {{ int $trainers.nodes }}  # always the same as parallelism and --nnodes
  parallelism: {{ int $trainers.nodes }}
  backoffLimit: 0  # one node cannot rejoin a static rendezvous
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "evictd.trainerLabels" . | nindent 8 }}
        {{- with $trainers.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $trainers.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- if not $sidecar }}
      subdomain: {{ quote $name }}
      {{- end }}
      restartPolicy: Never
      {{- include "evictd.podSettings" (list . $trainers) | nindent 6 }}
      {{- if $sidecar }}

      initContainers:
        {{- include "evictd.container" . | nindent 8 }}
      {{- end }}

      containers:
        - name: trainer
          {{- include "evictd.image" (list . $trainers) | nindent 10 }}
          command:
            - torchrun
            {{- if not $sidecar }}
            - --nnodes={{ int $trainers.nodes }}
            - --node-rank=$(JOB_COMPLETION_INDEX)
            {{- end }}
            - --nproc-per-node={{ int $trainers.processesPerNode | default (int $trainers.gpus) | default 1 }}
            - --master-addr={{ $sidecar | ternary "127.0.0.1" (printf "%s-0.%s" $name $name) }}
            - --master-port=29500
            {{- toYaml $trainers.args | nindent 12 }}
          env:
            {{- include "evictd.trainerEnv" . | nindent 12 }}
            {{- with $trainers.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          resources:  # the agent reports the memory limit as its host's memory
            {{- include "evictd.trainerResources" . | nindent 12 }}
          {{- include "evictd.containerSecurity" . | nindent 10 }}
          volumeMounts:
            {{- if not $sidecar }}
            - {name: evictd-client, mountPath: /run/evictd/client, readOnly: true}
            {{- end }}
            - {name: scratch, mountPath: /tmp}
            {{- if $trainers.spill.size }}
            - {name: spill, mountPath: /var/spill}
            {{- end }}
            {{- if $sharedMemory }}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- end }}
            {{- with $trainers.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}

      volumes:
        {{- if $sidecar }}
        {{- include "evictd.volumes" . | nindent 8 }}
        {{- else }}
        - name: evictd-client
          secret: {secretName: {{ include "evictd.clientSecret" . | quote }}, defaultMode: 0440}
        {{- end }}
        - name: scratch
          emptyDir: {}
        {{- if $trainers.spill.size }}
        {{- include "evictd.spillVolume" $trainers.spill | nindent 8 }}
        {{- end }}
        {{- with $sharedMemory }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ . }}}
        {{- end }}
        {{- with $trainers.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
