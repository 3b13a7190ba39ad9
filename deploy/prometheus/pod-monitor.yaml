# kubernetes.yml, for the Prometheus Operator, which leaves out pods that have ended by itself.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: evictd
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {app.kubernetes.io/part-of: evictd}
  podMetricsEndpoints:
    - port: evictd-metrics
      interval: 15s
      relabelings:
        - sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_label_app_kubernetes_io_instance]
          separator: /
          targetLabel: job
        - sourceLabels: [__meta_kubernetes_pod_name]
          targetLabel: instance
        - targetLabel: app
          replacement: evictd
