# Written from the Helm chart by `make manifests`. Edit your own copy freely.
apiVersion: v1
kind: Service
metadata:
  name: "evictd"
  labels:
    app.kubernetes.io/name: evictd
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: evictd
  ports:
    - {name: grpc, port: 7451}
---
# A StatefulSet never runs two copies of a pod, and two coordinators would each grant the whole ceiling.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: "evictd"
  labels:
    app.kubernetes.io/name: evictd
spec:
  serviceName: "evictd"
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: evictd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: evictd
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault

      containers:
        - name: evictd
          image: "evictd:0.2.0"
          args:
            - serve
            - --config=/etc/evictd/evictd.toml
            - --state-file=/var/lib/evictd/state.json
            - --listen=0.0.0.0:7451
            - --metrics-listen=0.0.0.0:9451
            - --tls-cert=/run/evictd/server/tls.crt
            - --tls-key=/run/evictd/server/tls.key
            - --token-file=/run/evictd/client/token
            - --operator-token-file=/run/evictd/server/operator-token
          # For the operator's commands under `kubectl exec`. The daemon's own token file is the flag above.
          env:
            - {name: EVICTD_ADDRESS, value: "127.0.0.1:7451"}
            - {name: EVICTD_TLS_CA, value: /run/evictd/client/ca.crt}
            - {name: EVICTD_TOKEN_FILE, value: /run/evictd/server/operator-token}
          ports:
            - {name: grpc, containerPort: 7451}
            - {name: evictd-metrics, containerPort: 9451}
          # Over HTTP, since the kubelet's gRPC probes cannot use TLS.
          startupProbe:
            httpGet: {path: /readyz, port: evictd-metrics}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: evictd-metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: evictd-metrics}
            timeoutSeconds: 6
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 250m
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Mount whole folders: a subPath mount never sees a change.
            - {name: config, mountPath: /etc/evictd, readOnly: true}
            - {name: client, mountPath: /run/evictd/client, readOnly: true}
            - {name: server, mountPath: /run/evictd/server, readOnly: true}
            - {name: state, mountPath: /var/lib/evictd}

      volumes:
        - name: config
          configMap: {name: "evictd"}
        - name: client
          secret: {secretName: "evictd-client", defaultMode: 0440}
        - name: server
          secret: {secretName: "evictd-server", defaultMode: 0440}
        - name: state
          emptyDir: {sizeLimit: 1Mi}
