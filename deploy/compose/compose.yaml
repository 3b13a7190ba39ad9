# docker compose -f deploy/compose/compose.yaml up --build
# Then open http://127.0.0.1:3000.
name: evictd

x-locked-down: &locked-down
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  evictd:
    <<: *locked-down
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: daemon}
    command:
      - serve
      - --config=/etc/evictd/evictd.toml
      - --state-file=/var/lib/evictd/state.json
      - --listen=0.0.0.0:7451
      - --metrics-listen=0.0.0.0:9451
      - --insecure  # the port is not published
    environment:
      EVICTD_ADDRESS: 127.0.0.1:7451
    healthcheck:
      test: [CMD, evictd, status]
      interval: 5s
      start_period: 30s
    restart: on-failure
    volumes:
      # The folder, since a mounted file goes stale when an editor replaces it.
      - ./config:/etc/evictd:ro
      - state:/var/lib/evictd

  trainers:
    <<: *locked-down
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: trainer}
    command: [evictd, demo, "--address=evictd:7451", --duration=1h, --spill=/var/spill]
    environment:
      EVICTD_REQUIRED: "1"  # fail with the cause, rather than train without a budget
      EVICTD_START_TIMEOUT: "60"
    init: true
    tmpfs: [/tmp]
    volumes:
      - spill:/var/spill  # for evicted rows; in a tmpfs they would still take memory
    depends_on:
      evictd: {condition: service_healthy}

  prometheus:
    <<: *locked-down
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - series:/prometheus

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/evictd.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/evictd.json:/etc/grafana/dashboards/evictd.json:ro
      - ../grafana/fleet.json:/etc/grafana/dashboards/fleet.json:ro

volumes:
  state:
  spill:
  series:
