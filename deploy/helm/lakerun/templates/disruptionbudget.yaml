{{- if and .Values.disruptionBudget.enabled (gt (include "lakerun.mostReplicas" . | int) 1) -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "lakerun.metadata" (list . "" dict) | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  # An outage of the ledger makes every replica unready, and must not also block the draining of nodes.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "lakerun.selector" . | nindent 6 }}
{{- end }}
