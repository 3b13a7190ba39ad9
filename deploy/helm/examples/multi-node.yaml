# Values for two nodes and a coordinator. deploy/kubernetes/multi-node is written from them.
config:
  memory_target: 4MiB  # small, so that the stand-in trainer reaches it within seconds
  disk_target: 16MiB
trainers:
  nodes: 2
  args: [/opt/evictd/train.py, --spill=/var/spill]
  spill: {size: 1Gi}
