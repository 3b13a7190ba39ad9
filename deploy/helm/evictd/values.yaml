# A release is one training job, and any number of them can share a namespace.

# coordinator: a pod of its own, which the trainers on all nodes reach over TLS.
# sidecar: a container in the trainers' one pod, reached over loopback. It needs Kubernetes 1.29.
# none: no job, for a release that only holds the dashboards.
mode: coordinator

# The keys of evictd.toml, of which memory_target is required. `helm upgrade` reaches a running daemon within
# a minute or two. A change of observe, job or log_format restarts a coordinator, and waits for a sidecar's next start.
config: {}
#  memory_target: 10GiB
#  tables:
#    user: {trigger_count: 200000}

# The name of the daemon's objects, in place of RELEASE-evictd.
fullnameOverride: ""
imagePullSecrets: []

daemon:
  image:
    repository: evictd
    tag: ""  # the chart's appVersion
    digest: ""
    pullPolicy: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 512Mi}
  # A PersistentVolumeClaim of this release's own. Without one, an operator's overrides go with the pod.
  stateClaim: ""
  # For the coordinator's pod.
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# For a coordinator. Trainers get only the client Secret.
credentials:
  # Make two tokens and a certificate for 825 days, unless the Secrets exist. They are yours from then on: no upgrade,
  # rollback or uninstall touches them, so edit them to rotate, and delete them when the job is gone.
  # `helm template`, and so Argo CD, would make new ones each time. There, turn this off and bring Secrets:
  # deploy/make-credentials.sh writes their files, given the host name RELEASE-evictd.
  create: true
  clientSecret: ""  # holds ca.crt and token; RELEASE-evictd-client if empty
  serverSecret: ""  # holds tls.crt, tls.key and operator-token; RELEASE-evictd-server if empty

# A Job that runs torchrun. Kubernetes lets no Job's pods change, so delete it before an upgrade that changes them.
trainers:
  # Turn this off to run them yourself, as in deploy/helm/examples. The values for spill and GPUs then do nothing.
  enabled: true
  image:
    repository: evictd-trainer
    tag: ""  # the chart's appVersion
    digest: ""
    pullPolicy: ""
  args: [/opt/evictd/train.py]  # what follows torchrun's flags for nodes and processes
  nodes: 1
  gpus: 0  # on each node
  gpuResource: nvidia.com/gpu
  processesPerNode: 0  # 0 is one for each GPU, or one without GPUs
  # The size of /dev/shm, which NCCL and DataLoader workers need. What it holds counts against the memory limit.
  # If empty, it is 1Gi with GPUs, and the runtime's own without.
  sharedMemory: ""
  # The memory limit is the host's memory to evictd. It must cover the pod's part of the ceiling, and the model.
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 2Gi}
  # A volume at /var/spill, for DynamicTBE(spill="/var/spill").
  spill:
    size: ""  # none if empty; keep it well over twice the pod's part of disk_target
    storageClass: ""  # of local disks; if empty, the volume is an emptyDir, and config.disk_target is required
  # Seconds that a trainer waits for its first allowance before it fails. 0 is 600, or 60 beside a sidecar.
  startTimeout: 0
  env: []
  volumes: []
  volumeMounts: []
  serviceAccountName: ""
  runtimeClassName: ""
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# For both kinds of pod. The default passes the pod security level `restricted`.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

# Let in only this release's trainers, and scrapes.
networkPolicy:
  enabled: true
  prometheusNamespace: monitoring

# The PodMonitor and the alerts need the Prometheus Operator, and cover only this release, whose `job` label is
# NAMESPACE/RELEASE. Leave them off if the files in deploy/prometheus already cover the whole cluster.
monitoring:
  labels: {}  # by which your Prometheus selects PodMonitors and PrometheusRules
  podMonitor:
    enabled: false
  alerts:
    enabled: false
    labels: {}  # added to each alert, to route it
    runbookUrl: ""  # where you serve docs/runbook.md; each alert links to its own entry
  # A ConfigMap for Grafana's dashboard sidecar. The dashboards show every job, so turn this on in one release only.
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
