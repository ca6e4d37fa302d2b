{{- define "rollbook.job" -}}
{{ .Values.monitoring.job | default (printf "%s/%s" .Release.Namespace (include "rollbook.name" .)) }}
{{- end }}

{{/* Takes a list of the root and a path. That file, with its queries narrowed to this release. */}}
{{- define "rollbook.queriesIn" -}}
{{ (first .).Files.Get (last .) | replace "job='rollbook'" (printf "job='%s'" (include "rollbook.job" (first .))) }}
{{- end }}
