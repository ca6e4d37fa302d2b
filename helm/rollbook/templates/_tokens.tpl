{{/* For each token, by its variable: the Secret and key that hold it, whether the chart makes that, and its given value. */}}
{{- define "rollbook.tokens" -}}
{{- $name := include "rollbook.name" . -}}
{{- $wanted := dict "ROLLBOOK_TOKEN" (list $name .Values.auth) -}}
{{- $_ := set $wanted "ROLLBOOK_METRICS_TOKEN" (list (print $name "-metrics") (.Values.auth.metrics | default dict)) -}}
{{- if .Values.auth.admin.enabled -}}
{{- $_ := set $wanted "ROLLBOOK_ADMIN_TOKEN" (list (print $name "-admin") .Values.auth.admin) -}}
{{- end -}}
{{- range $variable, $pair := $wanted }}
{{- $values := last $pair }}
{{ $variable }}:
  secret: {{ $values.existingSecret | default (first $pair) | quote }}
  key: {{ ternary "token" $values.existingSecretKey (empty $values.existingSecret) | quote }}
  isOurs: {{ empty $values.existingSecret }}
  given: {{ include "rollbook.text" $values.token | quote }}
{{- end }}
{{- end }}
