# Written from the Helm chart by `make manifests`. Edit your own copy freely.
# Gives pod 0 the name trainers-0.trainers, where torchrun's nodes meet.
apiVersion: v1
kind: Service
metadata:
  name: "trainers"
  labels:
    app.kubernetes.io/name: trainers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: trainers
---
apiVersion: batch/v1
kind: Job
metadata:
  name: "trainers"
  labels:
    app.kubernetes.io/name: trainers
spec:
  completionMode: Indexed
  completions: 2  # always the same as parallelism and --nnodes
  parallelism: 2
  backoffLimit: 0  # one node cannot rejoin a static rendezvous
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trainers
    spec:
      subdomain: "trainers"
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

      containers:
        - name: trainer
          image: "evictd-trainer:0.2.0"
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --nproc-per-node=1
            - --master-addr=trainers-0.trainers
            - --master-port=29500
            - /opt/evictd/train.py
            - --spill=/var/spill
          env:
            - {name: EVICTD_ADDRESS, value: "evictd:7451"}
            - {name: EVICTD_TLS_CA, value: /run/evictd/client/ca.crt}
            - {name: EVICTD_TOKEN_FILE, value: /run/evictd/client/token}
            - {name: EVICTD_REQUIRED, value: "1"}  # fail with the cause, rather than train without a budget
            - {name: EVICTD_START_TIMEOUT, value: "600"}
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
            - {name: evictd-client, mountPath: /run/evictd/client, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: spill, mountPath: /var/spill}

      volumes:
        - name: evictd-client
          secret: {secretName: "evictd-client", defaultMode: 0440}
        - name: scratch
          emptyDir: {}
        # A trainer cannot see this limit, and past it the kubelet evicts the pod. Keep it well over twice disk_target.
        - name: spill
          emptyDir: {sizeLimit: 1Gi}
