apiVersion: v1
kind: Service
{{ include "sidecar.metadata" (list . "" dict) }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "sidecar.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: sidecar-http}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: sidecar-grpc}
---
# The Service above pins a gRPC channel to one pod. This one resolves to every ready pod, for round-robin clients.
apiVersion: v1
kind: Service
{{ include "sidecar.metadata" (list . "-headless" dict) }}
spec:
  clusterIP: None
  selector:
    {{- include "sidecar.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.containerPorts.grpc }}, targetPort: sidecar-grpc}
