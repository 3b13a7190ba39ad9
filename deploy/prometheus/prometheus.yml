# Compose's Prometheus, and a pattern for any daemon at a fixed address.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: demo  # one name for each training job: the dashboard chooses by it
    static_configs:
      - targets: ["evictd:9451"]
        labels:
          app: evictd  # EvictdCoordinatorDown finds its targets by this
