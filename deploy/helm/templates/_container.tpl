{{- define "sidecar.args" -}}
- serve
- {{ required "Set model.source to the MODEL that `sidecar serve` should load." .Values.model.source | quote }}
- --host=0.0.0.0
- --http-port={{ .Values.containerPorts.http }}
- --grpc-port={{ .Values.containerPorts.grpc }}
- --health-port={{ .Values.containerPorts.health }}
- --drain-delay={{ .Values.shutdown.drainSeconds }}
- --drain-timeout={{ .Values.shutdown.graceSeconds }}
- --max-connection-age={{ .Values.maxConnectionAgeSeconds }}
{{- include "sidecar.option" (list "name" (.Values.model.name | default .Release.Name)) }}
{{- include "sidecar.option" (list "model-version" .Values.model.version) }}
{{- include "sidecar.option" (list "weights" .Values.model.weights) }}
{{- include "sidecar.option" (list "baseline" .Values.model.baseline) }}
{{- include "sidecar.option" (list "upstream" .Values.upstream.address) }}
{{- if .Values.gpu.count }}
- --device=cuda
{{- else }}
- --device=cpu
{{- end }}
{{- if .Values.policy }}
- --policy=/etc/sidecar/policy/policy.toml
{{- end }}
{{- if .Values.tls.secretName }}
- --tls-cert=/etc/sidecar/tls/tls.crt
- --tls-key=/etc/sidecar/tls/tls.key
{{- if .Values.tls.mutual }}
- --tls-client-ca=/etc/sidecar/tls/ca.crt
{{- end }}
{{- else if .Values.tls.mutual }}
{{- fail "tls.mutual needs tls.secretName." }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "sidecar.modelMount" -}}
{name: model, mountPath: {{ quote .Values.model.mountPath }}, readOnly: true}
{{- end }}

{{- define "sidecar.container" -}}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.count }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource .Values.gpu.count)) }}
{{- end -}}
name: sidecar
image: "{{ required "Set image.repository to where you pushed the image." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
args:
  {{- include "sidecar.args" . | nindent 2 }}
env:
  {{- $threadsGiven := false }}
  {{- range .Values.env }}{{ $threadsGiven = or $threadsGiven (eq .name "OMP_NUM_THREADS") }}{{ end }}
  {{- if and (not $threadsGiven) (dig "requests" "cpu" nil $resources) }}
  # Without it, torch starts a thread for each of the node's cores.
  - name: OMP_NUM_THREADS
    valueFrom:
      resourceFieldRef: {containerName: sidecar, resource: requests.cpu}
  {{- end }}
  {{- with .Values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
ports:
  - {name: sidecar-http, containerPort: {{ .Values.containerPorts.http }}}
  - {name: sidecar-grpc, containerPort: {{ .Values.containerPorts.grpc }}}
  - {name: sidecar-health, containerPort: {{ .Values.containerPorts.health }}}
# No probe presents a client certificate, so all three use the plaintext health port.
# The server is live while the model loads. An upstream in this pod starts only once the first probe has passed.
startupProbe:
  grpc: {port: {{ .Values.containerPorts.health }}, service: liveness}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 90
livenessProbe:
  grpc: {port: {{ .Values.containerPorts.health }}, service: liveness}
  timeoutSeconds: 5
readinessProbe:
  grpc: {port: {{ .Values.containerPorts.health }}, service: readiness}
  periodSeconds: 3
  timeoutSeconds: 3
  failureThreshold: 2
resources:
  {{- toYaml $resources | nindent 2 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: scratch, mountPath: /tmp}
  {{- if .Values.model.volume }}
  - {{ include "sidecar.modelMount" . }}
  {{- end }}
  {{- if .Values.policy }}
  - {name: policy, mountPath: /etc/sidecar/policy, readOnly: true}
  {{- end }}
  {{- if .Values.tls.secretName }}
  - {name: tls, mountPath: /etc/sidecar/tls, readOnly: true}
  {{- end }}
{{- end }}
