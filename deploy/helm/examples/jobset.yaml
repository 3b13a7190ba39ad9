# JobSet runs the trainers, and the chart only their coordinator:
#   helm install ranker deploy/helm/evictd --set trainers.enabled=false,config.memory_target=4MiB
#   kubectl apply -f deploy/helm/examples/jobset.yaml
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: ranker
spec:
  failurePolicy: {maxRestarts: 2}  # restarts all nodes together, under the same coordinator
  replicatedJobs:
    - name: nodes
      template:
        spec:
          completionMode: Indexed
          completions: 2  # always the same as parallelism and --nnodes
          parallelism: 2
          backoffLimit: 0
          template:
            metadata:
              labels:  # the coordinator's network policy lets in only these
                app.kubernetes.io/name: trainers
                app.kubernetes.io/instance: ranker
                app.kubernetes.io/part-of: evictd
            spec:
              restartPolicy: Never
              securityContext:
                {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
              containers:
                - name: trainer
                  image: evictd-trainer:0.2.0
                  command:
                    - torchrun
                    - --nnodes=2
                    - --node-rank=$(JOB_COMPLETION_INDEX)
                    - --nproc-per-node=1
                    - --master-addr=ranker-nodes-0-0.ranker
                    - --master-port=29500
                    - /opt/evictd/train.py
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
