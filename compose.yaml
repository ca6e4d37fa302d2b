# Rollbook and Prometheus on one machine. docs/operating.md explains it.
#
#   export ROLLBOOK_TOKEN=$(openssl rand -hex 20)
#   docker compose up --detach
name: rollbook

services:
  rollbook:
    build: .
    environment:
      ROLLBOOK_TOKEN: ${ROLLBOOK_TOKEN:?set it to the token that clients are to present}
      # Without one, nothing can be deleted through the service.
      ROLLBOOK_ADMIN_TOKEN: ${ROLLBOOK_ADMIN_TOKEN:-}
    # Docker publishes a port past the host's firewall, so these stay on loopback until you say otherwise.
    ports:
      - 127.0.0.1:7655:7655
      - 127.0.0.1:7656:7656
    volumes:
      - runs:/data
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:7656/readyz')"]
      interval: 15s
      start_period: 1m
    # Time to turn the journal into Parquet.
    stop_grace_period: 5m
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    # Prometheus asks for no token itself, and shows the runs' names and scores to whoever reaches this port.
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/rollbook/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    secrets: [rollbook_token]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

secrets:
  # /metrics needs it.
  rollbook_token:
    environment: ROLLBOOK_TOKEN

volumes:
  runs:
  prometheus:
