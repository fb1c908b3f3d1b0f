{{/* One TOML value. Helm's toToml would write the whole numbers of a values file as floats. */}}
{{- define "lakerun.tomlValue" -}}
{{- $items := list -}}
{{- if kindIs "map" . -}}
  {{- range $key, $value := . -}}
    {{- if not (kindIs "invalid" $value) -}}
      {{- $items = append $items (printf "%s = %s" (toJson $key) (include "lakerun.tomlValue" $value)) -}}
    {{- end -}}
  {{- end -}}
  {{- printf "{ %s }" (join ", " $items) -}}
{{- else if kindIs "slice" . -}}
  {{- range . }}{{ $items = append $items (include "lakerun.tomlValue" .) }}{{ end -}}
  {{- printf "[%s]" (join ", " $items) -}}
{{- else -}}
  {{- toRawJson . -}}
{{- end -}}
{{- end }}

{{- define "lakerun.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- $_ := set $config "limits" (merge ($config.limits | default dict) (dict "spill_bytes" .Values.spill.size)) -}}
{{- if .Values.tls.secret -}}
  {{- $tls := dict "certificate" "/etc/lakerun/tls/tls.crt" "key" "/etc/lakerun/tls/tls.key" -}}
  {{- if ne .Values.tls.clientCertificates "none" -}}
    {{- $_ := set $tls "client_ca" "/etc/lakerun/tls/ca.crt" -}}
    {{- $_ := set $tls "client_certificate_optional" (eq .Values.tls.clientCertificates "optional") -}}
  {{- end -}}
  {{- $_ := set $config "tls" $tls -}}
{{- end -}}
{{- $auth := dict -}}
{{- if .Values.auth.tokensSecret }}{{ $_ := set $auth "tokens_file" "/etc/lakerun/auth/tokens" }}{{ end -}}
{{- with .Values.auth.jwt }}{{ $_ := set $auth "jwt" . }}{{ end -}}
{{- with $auth }}{{ $_ := set $config "auth" . }}{{ end -}}
{{- range $key, $value := $config -}}
  {{- if not (kindIs "invalid" $value) -}}
    {{- printf "%s = %s\n" $key (include "lakerun.tomlValue" $value) -}}
  {{- end -}}
{{- end -}}
{{- end }}
