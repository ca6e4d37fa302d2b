{{/*
The name of the main objects, and the stem of the others'. A Service's must start with a letter and have no dot, unlike a
release's. Kubernetes adds 11 characters to a StatefulSet's in a label that may have 63. A name that has to change for
these gets a hash, so that two releases never share one.
*/}}
{{- define "rollbook.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,51}$" $name -}}
{{- $name -}}
{{- else -}}
{{- $stem := regexReplaceAll "^[^a-z]+" $name "" | replace "." "-" | trunc 43 | trimAll "-" -}}
{{- printf "%s-%s" $stem (sha256sum .Release.Name | trunc 8) -}}
{{- end -}}
{{- end }}

{{/* The address that clients in the cluster use. */}}
{{- define "rollbook.host" -}}
{{ include "rollbook.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "rollbook.tlsName" -}}
{{ .Values.tls.serverName | default (include "rollbook.host" .) }}
{{- end }}

{{- define "rollbook.store" -}}
{{- with .Values.s3 -}}
{{- if .bucket }}{{ printf "s3://%s/%s" .bucket (trimAll "/" .prefix) | trimSuffix "/" }}{{ else }}/data{{ end -}}
{{- end -}}
{{- end }}

{{/* A selector cannot change in an upgrade, so these hold no version. */}}
{{- define "rollbook.selectorLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rollbook.labels" -}}
{{ include "rollbook.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a list of the root and the user's labels. The chart's own win, since selectors depend on them. */}}
{{- define "rollbook.labelsWith" -}}
{{ merge (include "rollbook.labels" (first .) | fromYaml) (last . | default dict) | toYaml }}
{{- end }}

{{/* A value that YAML may have taken for a number, which would print as 2.0260101e+07. */}}
{{- define "rollbook.text" -}}
{{ if kindIs "float64" . }}{{ int64 . }}{{ else }}{{ . }}{{ end }}
{{- end }}
