{{- $evictd := .Subcharts.evictd }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ quote .Release.Name }}
spec:
  template:
    metadata:
      labels:  # Prometheus finds the pod by these
        {{- include "evictd.releaseLabels" $evictd | nindent 8 }}
    spec:
      restartPolicy: Never
      securityContext:
        {{- toYaml $evictd.Values.podSecurityContext | nindent 8 }}
      initContainers:
        {{- include "evictd.container" $evictd | nindent 8 }}
      containers:
        - name: trainer
          image: evictd-trainer:0.2.0
          command: [python, /opt/evictd/train.py]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          env:
            {{- include "evictd.trainerEnv" $evictd | nindent 12 }}
      volumes:
        {{- include "evictd.volumes" $evictd | nindent 8 }}
