{{- $protocol := ternary "tls" "grpc" (not (empty .Values.tls.secret)) -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "lakerun.metadata" (list . "" dict) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "lakerun.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port | int }}, targetPort: grpc, appProtocol: {{ $protocol }}}
    {{- with .Values.service.httpPort }}
    - {name: http, port: {{ . | int }}, targetPort: http, appProtocol: {{ ternary "tls" "http" (eq $protocol "tls") }}}
    {{- end }}
---
# For clients that balance calls themselves, and for Prometheus. Metrics need no authentication, so their port stays off
# the Service above, which may be a load balancer, unless service.httpPort asks for it.
apiVersion: v1
kind: Service
metadata:
  {{- include "lakerun.metadata" (list . "-headless" (dict "app.kubernetes.io/component" "replicas")) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "lakerun.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: {{ $protocol }}}
    - {name: http, port: 9090, targetPort: http, appProtocol: http}
