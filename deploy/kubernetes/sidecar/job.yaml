# Written from the Helm chart by `make manifests`. Edit your own copy freely.
apiVersion: batch/v1
kind: Job
metadata:
  name: "train"
  labels:
    app.kubernetes.io/name: train
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        app.kubernetes.io/name: train
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault

      initContainers:
        - name: evictd
          image: "evictd:0.2.0"
          # Makes it a sidecar: it starts before the trainers, restarts alone, and stops when they are done.
          restartPolicy: Always
          args:
            - serve
            - --config=/etc/evictd/evictd.toml
            - --state-file=/var/lib/evictd/state.json
            - --listen=127.0.0.1:7451
            - --metrics-listen=0.0.0.0:9451
          ports:
            - {name: evictd-metrics, containerPort: 9451}
          # Over HTTP, since the kubelet's gRPC probes cannot use TLS.
          startupProbe:
            httpGet: {path: /readyz, port: evictd-metrics}
            periodSeconds: 1
            failureThreshold: 60
          # There is no readiness probe: a sidecar's would mark the trainers unready too.
          livenessProbe:
            httpGet: {path: /healthz, port: evictd-metrics}
            timeoutSeconds: 6
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 100m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Mount whole folders: a subPath mount never sees a change.
            - {name: evictd-config, mountPath: /etc/evictd, readOnly: true}
            - {name: evictd-state, mountPath: /var/lib/evictd}

      containers:
        - name: trainer
          image: "evictd-trainer:0.2.0"
          command:
            - torchrun
            - --nproc-per-node=2
            - --master-addr=127.0.0.1
            - --master-port=29500
            - /opt/evictd/train.py
            - --spill=/var/spill
          env:
            - {name: EVICTD_ADDRESS, value: "127.0.0.1:7451"}
            - {name: EVICTD_REQUIRED, value: "1"}  # fail with the cause, rather than train without a budget
            - {name: EVICTD_START_TIMEOUT, value: "60"}
          resources:  # the agent reports the memory limit as its host's memory
            limits:
              memory: 2Gi
            requests:
              cpu: "1"
              ephemeral-storage: 1Gi
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: spill, mountPath: /var/spill}

      volumes:
        - name: evictd-config
          configMap: {name: "train-evictd"}
        - name: evictd-state
          emptyDir: {sizeLimit: 1Mi}
        - name: scratch
          emptyDir: {}
        # A trainer cannot see this limit, and past it the kubelet evicts the pod. Keep it well over twice disk_target.
        - name: spill
          emptyDir: {sizeLimit: 1Gi}
