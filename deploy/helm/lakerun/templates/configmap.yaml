apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "lakerun.metadata" (list . "" dict) | nindent 2 }}
data:
  lakerun.toml: |
    {{- include "lakerun.config" . | trim | nindent 4 }}
