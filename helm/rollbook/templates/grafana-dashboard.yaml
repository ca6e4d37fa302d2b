{{- if .Values.monitoring.grafanaDashboard.enabled }}
{{- $name := include "rollbook.name" . }}
{{- $dashboard := include "rollbook.queriesIn" (list . "files/grafana-dashboard.json") | mustFromJson }}
{{- /* One Grafana may show several releases, so the file, the title and the uid are this one's own. */}}
{{- $_ := set $dashboard "title" (printf "Rollbook (%s/%s)" .Release.Namespace $name) }}
{{- $_ := set $dashboard "uid" (sha256sum $dashboard.title | trunc 16 | print "rollbook-") }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-grafana
  labels:
    {{- include "rollbook.labelsWith" (list . .Values.monitoring.grafanaDashboard.labels) | nindent 4 }}
data:
  {{ .Release.Namespace }}.{{ $name }}.json: {{ toJson $dashboard | quote }}
{{- end }}
