evictd:
  mode: sidecar
  trainers: {enabled: false}
  config: {memory_target: 4MiB}
