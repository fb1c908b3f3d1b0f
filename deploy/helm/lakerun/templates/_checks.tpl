{{/* Refuses values that would lose data or could not work. */}}
{{- define "lakerun.check" -}}
{{- if not .Values.image.repository -}}
  {{- fail "image.repository is required: build the Dockerfile and push the image to your registry" -}}
{{- end -}}
{{- if lt (include "lakerun.budgetMi" . | int) 64 -}}
  {{- fail "memory.budget must be at least 64Mi" -}}
{{- end -}}
{{- include "lakerun.checkLedger" . -}}
{{- include "lakerun.checkTables" . -}}
{{- include "lakerun.checkSources" . -}}
{{- include "lakerun.checkAccess" . -}}
{{- include "lakerun.checkOverrides" . -}}
{{- end }}

{{/* Takes the root and a path. Steps are plain names, so that none can lead out of the claim. */}}
{{- define "lakerun.isOnClaim" -}}
{{- if and (index . 0).Values.persistence.enabled (regexMatch `^/data(/[\w-][\w.=-]*)*/?$` (index . 1)) -}}true{{- end -}}
{{- end }}

{{- define "lakerun.checkLedger" -}}
{{- $url := .Values.ledger.url -}}
{{- if hasPrefix "sqlite:" $url -}}
  {{- if not (include "lakerun.isOnClaim" (list . (trimPrefix "sqlite://" $url))) -}}
    {{- fail "ledger.url is on the pod's own disk, and would be lost with the pod: use PostgreSQL, or sqlite:///data/ledger.db with persistence.enabled" -}}
  {{- end -}}
{{- else if not (regexMatch "^postgres(ql)?://" $url) -}}
  {{- fail "ledger.url must be postgres://USER@HOST/DATABASE, or sqlite:///data/ledger.db with persistence.enabled" -}}
{{- else if regexMatch "^[a-z]+://[^/:]*:[^?]*@|[?&]password=" $url -}}
  {{- fail "ledger.url holds a password, which the pod's arguments would show: use ledger.passwordSecret" -}}
{{- end -}}
{{- if gt (include "lakerun.mostReplicas" . | int) 1 -}}
  {{- with include "lakerun.whyAlone" . }}{{ fail . }}{{ end -}}
{{- end -}}
{{- end }}

{{/* Every setting that says where tables may be. */}}
{{- define "lakerun.checkTables" -}}
{{- if not .Values.warehouse -}}
  {{- fail "warehouse is required, since the default is on the pod's own disk" -}}
{{- end -}}
{{- $places := dict "warehouse" .Values.warehouse -}}
{{- range $index, $prefix := .Values.allow -}}
  {{- if contains "," $prefix }}{{ fail (printf "allow[%d] holds a comma: give each prefix an entry" $index) }}{{ end -}}
  {{- $_ := set $places (printf "allow[%d]" $index) $prefix -}}
{{- end -}}
{{- range $name, $catalog := .Values.config.catalogs -}}
  {{- if and $catalog (has (toString $catalog.type) (list "hadoop" "ledger")) -}}
    {{- $_ := set $places (printf "config.catalogs.%s.warehouse" $name) $catalog.warehouse -}}
  {{- end -}}
{{- end -}}
{{- range $name, $table := .Values.config.tables -}}
  {{- if and $table $table.path -}}
    {{- $_ := set $places (printf "config.tables.%s.path" $name) $table.path -}}
  {{- end -}}
{{- end -}}
{{- range $key, $place := $places -}}
  {{- $remote := regexMatch "^(s3[an]?|gs|abfss?|hdfs)://" (toString $place) -}}
  {{- if not (or $remote (include "lakerun.isOnClaim" (list $ (toString $place | trimPrefix "file://")))) -}}
    {{- fail (printf "%s may be on the pod's own disk, and would be lost with the pod: use an s3, gs, abfs or hdfs URI, or a folder under /data with persistence.enabled" $key) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* A secret that is given as {file: ...} is a map, and is not looked at. */}}
{{- define "lakerun.checkSources" -}}
{{- range $name, $source := .Values.config.sources -}}
  {{- $source = $source | default dict -}}
  {{- $exposed := list -}}
  {{- range $key, $url := pick $source "url" "schema_registry" -}}
    {{- if and (kindIs "string" $url) (regexMatch `^[a-z]+://[^/:]*:([^$@]|\$[^{])[^?]*@|[?&]password=([^$&]|\$[^{])` $url) -}}
      {{- $exposed = append $exposed $key -}}
    {{- end -}}
  {{- end -}}
  {{- range $key, $value := $source.properties -}}
    {{- if and $value (regexMatch `(password|secret|passphrase|key\.pem)$` $key) (not (kindIs "map" $value)) (not (hasPrefix "${" (toString $value))) -}}
      {{- $exposed = append $exposed (printf "properties.%s" $key) -}}
    {{- end -}}
  {{- end -}}
  {{- with $exposed -}}
    {{- fail (printf "config.sources.%s.%s holds a secret, which the ConfigMap would show: give it as ${VARIABLE} with envSecrets, or as {file: PATH} with fileSecrets" $name (first .)) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "lakerun.checkAccess" -}}
{{- $certificates := ne .Values.tls.clientCertificates "none" -}}
{{- if and $certificates (not .Values.tls.secret) -}}
  {{- fail "tls.clientCertificates needs tls.secret" -}}
{{- end -}}
{{- if or $certificates .Values.auth.tokensSecret .Values.auth.jwt -}}
  {{- if not .Values.config.principals -}}
    {{- fail "config.principals is empty, so every call would be refused" -}}
  {{- end -}}
{{- else if not .Values.auth.allowUnauthenticated -}}
  {{- fail "set auth.tokensSecret, auth.jwt or tls.clientCertificates, or else auth.allowUnauthenticated" -}}
{{- end -}}
{{- end }}

{{/* A second way to give a setting would get past the checks above. */}}
{{- define "lakerun.checkOverrides" -}}
{{- range list "listen" "http_listen" "data_dir" "warehouse" "allow" "ledger" "memory" "spill_dir" "log_format" "grace_seconds" "allow_unauthenticated" "tls" "auth" -}}
  {{- if hasKey $.Values.config . -}}
    {{- fail (printf "config.%s is set by the chart, from its own values" .) -}}
  {{- end -}}
{{- end -}}
{{- range .Values.env -}}
  {{- if hasPrefix "LAKERUN_" .name -}}
    {{- fail (printf "env may not hold %s: the chart sets lakerun's own settings from its values" .name) -}}
  {{- end -}}
{{- end -}}
{{- end }}
