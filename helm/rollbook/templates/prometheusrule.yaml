{{- $options := .Values.monitoring.prometheusRule }}
{{- if $options.enabled }}
{{- $groups := list }}
{{- $unwanted := $options.without | default list }}
{{- $unknown := $unwanted }}
{{- range (include "rollbook.queriesIn" (list . "files/alerts.yaml") | fromYaml).groups }}
  {{- $kept := list }}
  {{- range .rules }}
    {{- if not (has .alert $unwanted) }}{{ $kept = append $kept . }}{{ end }}
    {{- $unknown = without $unknown .alert }}
  {{- end }}
  {{- $groups = append $groups (set . "rules" $kept) }}
{{- end }}
{{- with $unknown }}
  {{- fail (printf "monitoring.prometheusRule.without names %s, which is no alert; docs/monitoring.md lists them" (first .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "rollbook.name" . }}
  labels:
    {{- include "rollbook.labelsWith" (list . $options.labels) | nindent 4 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
