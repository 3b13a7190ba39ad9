# Values for one pod with a sidecar. deploy/kubernetes/sidecar is written from them.
mode: sidecar
config:
  memory_target: 4MiB  # small, so that the stand-in trainer reaches it within seconds
  disk_target: 16MiB
daemon:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 256Mi}
trainers:
  processesPerNode: 2
  args: [/opt/evictd/train.py, --spill=/var/spill]
  spill: {size: 1Gi}
