{{/* Leaves room for the longest suffix in a name of 63 characters. */}}
{{- define "lakerun.name" -}}
{{- ternary .Release.Name (printf "%s-lakerun" .Release.Name) (contains "lakerun" .Release.Name) | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "lakerun.selector" -}}
app.kubernetes.io/name: lakerun
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "lakerun.labels" -}}
{{ include "lakerun.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root, a suffix for the name, and more labels. */}}
{{- define "lakerun.metadata" -}}
{{- $root := index . 0 -}}
name: {{ include "lakerun.name" $root }}{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "lakerun.labels" $root | fromYaml) (index . 2) | toYaml | nindent 2 }}
{{- end }}

{{- define "lakerun.mostReplicas" -}}
{{- ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled | int -}}
{{- end }}

{{/* Why two pods may never run at once, not even during an upgrade. Empty if they may. */}}
{{- define "lakerun.whyAlone" -}}
{{- if hasPrefix "sqlite:" .Values.ledger.url -}}
a SQLite ledger serves one replica: set replicas to 1 with no autoscaling, or use PostgreSQL
{{- else if and .Values.persistence.enabled (ne .Values.persistence.accessMode "ReadWriteMany") -}}
several replicas need a persistence.accessMode of ReadWriteMany
{{- end -}}
{{- end }}

{{- define "lakerun.budgetMi" -}}
{{- $budget := .Values.memory.budget -}}
{{- mul (regexFind "^[0-9]+" $budget) (ternary 1024 1 (hasSuffix "Gi" $budget)) -}}
{{- end }}

{{- define "lakerun.containerMemory" -}}
{{- add 256 (div (mul (include "lakerun.budgetMi" .) (add 100 .Values.memory.headroomPercent)) 100) -}}Mi
{{- end }}
