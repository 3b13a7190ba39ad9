{{/*
The daemon's container and its volumes, as a coordinator or a sidecar.
A chart that depends on this one can put them in a pod of its own, as deploy/helm/examples/own-chart does.
*/}}

{{- define "evictd.container" -}}
{{- $sidecar := eq .Values.mode "sidecar" -}}
{{- $prefix := include "evictd.volumePrefix" . -}}
- name: evictd
  {{- include "evictd.image" (list . .Values.daemon) | nindent 2 }}
  {{- if $sidecar }}
  # Makes it a sidecar: it starts before the trainers, restarts alone, and stops when they are done.
  restartPolicy: Always
  {{- end }}
  args:
    - serve
    - --config=/etc/evictd/evictd.toml
    - --state-file=/var/lib/evictd/state.json
    - --listen={{ $sidecar | ternary "127.0.0.1" "0.0.0.0" }}:7451
    - --metrics-listen=0.0.0.0:9451
  {{- if not $sidecar }}
    - --tls-cert=/run/evictd/server/tls.crt
    - --tls-key=/run/evictd/server/tls.key
    - --token-file=/run/evictd/client/token
    - --operator-token-file=/run/evictd/server/operator-token
  # For the operator's commands under `kubectl exec`. The daemon's own token file is the flag above.
  env:
    - {name: EVICTD_ADDRESS, value: "127.0.0.1:7451"}
    - {name: EVICTD_TLS_CA, value: /run/evictd/client/ca.crt}
    - {name: EVICTD_TOKEN_FILE, value: /run/evictd/server/operator-token}
  {{- end }}
  ports:
    {{- if not $sidecar }}
    - {name: grpc, containerPort: 7451}
    {{- end }}
    - {name: evictd-metrics, containerPort: 9451}
  # Over HTTP, since the kubelet's gRPC probes cannot use TLS.
  startupProbe:
    httpGet: {path: /readyz, port: evictd-metrics}
    periodSeconds: 1
    failureThreshold: 60
  {{- if $sidecar }}
  # There is no readiness probe: a sidecar's would mark the trainers unready too.
  {{- else }}
  readinessProbe:
    httpGet: {path: /readyz, port: evictd-metrics}
    periodSeconds: 2
    timeoutSeconds: 2
  {{- end }}
  livenessProbe:
    httpGet: {path: /healthz, port: evictd-metrics}
    timeoutSeconds: 6
  resources:
    {{- toYaml .Values.daemon.resources | nindent 4 }}
  {{- include "evictd.containerSecurity" . | nindent 2 }}
  volumeMounts:
    # Mount whole folders: a subPath mount never sees a change.
    - {name: {{ $prefix }}config, mountPath: /etc/evictd, readOnly: true}
    {{- if not $sidecar }}
    - {name: client, mountPath: /run/evictd/client, readOnly: true}
    - {name: server, mountPath: /run/evictd/server, readOnly: true}
    {{- end }}
    - {name: {{ $prefix }}state, mountPath: /var/lib/evictd}
{{- end }}

{{- define "evictd.volumes" -}}
{{- $prefix := include "evictd.volumePrefix" . -}}
- name: {{ $prefix }}config
  configMap: {name: {{ include "evictd.name" . | quote }}}
{{- if ne .Values.mode "sidecar" }}
- name: client
  secret: {secretName: {{ include "evictd.clientSecret" . | quote }}, defaultMode: 0440}
- name: server
  secret: {secretName: {{ include "evictd.serverSecret" . | quote }}, defaultMode: 0440}
{{- end }}
- name: {{ $prefix }}state
  {{- with .Values.daemon.stateClaim }}
  persistentVolumeClaim: {claimName: {{ quote . }}}
  {{- else }}
  emptyDir: {sizeLimit: 1Mi}
  {{- end }}
{{- end }}

{{/* A sidecar's volumes lie among the trainers' own. */}}
{{- define "evictd.volumePrefix" -}}
{{ eq .Values.mode "sidecar" | ternary "evictd-" "" }}
{{- end }}
