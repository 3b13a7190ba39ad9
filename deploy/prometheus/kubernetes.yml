# Add this job to a Prometheus that runs in the cluster. With the Prometheus Operator, use pod-monitor.yaml.
scrape_configs:
  - job_name: evictd
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod  # unlike the endpoints role in Prometheus 2, it sees a sidecar's ports
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: evictd-metrics
        action: keep
      # The coordinator of a job that has ended is not down.
      - source_labels: [__meta_kubernetes_pod_phase]
        regex: Succeeded|Failed
        action: drop
      - source_labels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_label_app_kubernetes_io_instance]
        separator: /
        target_label: job
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: instance
      - target_label: app
        replacement: evictd
