apiVersion: 1
providers:
  - name: stability-sidecar
    type: file
    options:
      path: /var/lib/grafana/dashboards
