{{- if .Values.policy }}
apiVersion: v1
kind: ConfigMap
{{ include "sidecar.metadata" (list . "-policy" dict) }}
data:
  policy.toml: {{ toJson .Values.policy }}
{{- end }}
