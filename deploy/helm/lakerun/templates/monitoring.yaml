{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "lakerun.metadata" (list . "" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  # The alerts and the dashboard look for the job `lakerun`.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "lakerun.selector" . | nindent 6 }}
      app.kubernetes.io/component: replicas
  endpoints:
    - {port: http, path: /metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "lakerun.metadata" (list . "" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "lakerun.metadata" (list . "-dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  lakerun.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
