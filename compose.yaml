# The sidecar with Prometheus, Alertmanager and Grafana, all published on loopback only.
#
#   MODELS=./models MODEL=model.py:build BASELINE=baseline.safetensors docker compose up --build
#
# MODELS is the folder that holds the other two, and WEIGHTS if you set it. Any user must be able to read it.
name: stability-sidecar

services:
  sidecar:
    build: .
    image: stability-sidecar:0.1.0
    command: [serve]
    working_dir: /models
    environment:
      SIDECAR_MODEL: ${MODEL:?set MODEL, as for sidecar serve}
      SIDECAR_BASELINE: ${BASELINE:-}
      SIDECAR_WEIGHTS: ${WEIGHTS:-}
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 30s
    volumes:
      - ${MODELS:?set MODELS to the folder that holds the model}:/models:ro
      - scratch:/tmp

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/rules.yml:/etc/prometheus/rules.yml:ro

  alertmanager:
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./deploy/alertmanager/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Anyone on this machine may look, and there is no administrator with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/sidecar.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/var/lib/grafana/dashboards:ro

volumes:
  scratch:
