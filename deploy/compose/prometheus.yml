# For compose.yaml, where each service is reached by its name.
global:
  scrape_interval: 10s
rule_files: [rules.yml]
alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
scrape_configs:
  - job_name: sidecar
    static_configs:
      - targets: ["sidecar:8000"]
