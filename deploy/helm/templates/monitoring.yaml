{{- $operator := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" }}
{{- if and $operator .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "sidecar.metadata" (list . "" .Values.podMonitor.labels) }}
spec:
  # SidecarDown knows a sidecar by this job, even one that has never answered.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "sidecar.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: sidecar-http
      interval: {{ .Values.podMonitor.interval }}
      {{- if .Values.tls.secretName }}
      scheme: https
      tlsConfig:
        {{- if not .Values.podMonitor.tlsConfig }}
        {{- fail "With TLS, set podMonitor.tlsConfig: without it every scrape would fail." }}
        {{- end }}
        {{- toYaml .Values.podMonitor.tlsConfig | nindent 8 }}
      {{- end }}
      relabelings:
        # A pod that is still pulling its image is not down.
        - {action: drop, sourceLabels: [__meta_kubernetes_pod_phase], regex: Pending}
        # So that an alert names the pod, and not its address.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
{{- end }}
{{- if and $operator .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "sidecar.metadata" (list . "" .Values.prometheusRule.labels) }}
spec:
  {{- $runbooks := include "sidecar.link" .Values.runbookUrl }}
  {{- $grafana := include "sidecar.link" .Values.grafanaUrl }}
  {{- $rules := .Files.Get "files/rules.yml" | replace "docs/runbooks.md" $runbooks | replace "http://localhost:3000" $grafana }}
  {{- $rules | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "sidecar.metadata" (list . "-dashboard" .Values.dashboard.labels) }}
data:
  stability-sidecar.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
