apiVersion: 1
providers:
  - name: evictd
    type: file
    options:
      path: /etc/grafana/dashboards
