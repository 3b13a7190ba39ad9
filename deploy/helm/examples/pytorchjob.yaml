# Kubeflow's Training Operator runs the trainers, and the chart only their coordinator:
#   helm install ranker deploy/helm/evictd --set trainers.enabled=false,config.memory_target=4MiB
#   kubectl apply -f deploy/helm/examples/pytorchjob.yaml
# The operator adds an init container to workers that the pod security level `restricted` refuses.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: ranker
spec:
  nprocPerNode: "1"
  pytorchReplicaSpecs:
    Master: &node
      replicas: 1
      restartPolicy: Never  # one node cannot rejoin a static rendezvous
      template:
        metadata:
          labels:  # the coordinator's network policy lets in only these
            app.kubernetes.io/name: trainers
            app.kubernetes.io/instance: ranker
            app.kubernetes.io/part-of: evictd
        spec:
          securityContext:
            {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: pytorch  # the operator requires this name
              image: evictd-trainer:0.2.0
              command: [torchrun, /opt/evictd/train.py]  # it reads the PET_ variables that the operator sets
              env:
                - {name: EVICTD_ADDRESS, value: "ranker-evictd:7451"}
                - {name: EVICTD_TLS_CA, value: /run/evictd/client/ca.crt}
                - {name: EVICTD_TOKEN_FILE, value: /run/evictd/client/token}
                - {name: EVICTD_REQUIRED, value: "1"}
                - {name: EVICTD_START_TIMEOUT, value: "600"}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              resources:
                limits: {memory: 2Gi}
              volumeMounts:
                - {name: evictd-client, mountPath: /run/evictd/client, readOnly: true}
          volumes:
            - name: evictd-client
              secret: {secretName: ranker-evictd-client}
    Worker:
      <<: *node
      replicas: 1  # the number of nodes, less the master
