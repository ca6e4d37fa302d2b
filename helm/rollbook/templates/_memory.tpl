{{/* Half of the container's memory limit, if it has one. The rest is for the dashboard's processes, and for margin. */}}
{{- define "rollbook.halfTheLimit" -}}
{{- with dig "limits" "memory" "" (.Values.resources | default dict) -}}
  {{- $limit := include "rollbook.text" . -}}
  {{- $unit := regexFind "[A-Za-z]*$" $limit -}}
  {{- $scales := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
  {{- $half := divf (mulf (trimSuffix $unit $limit | float64) (get $scales $unit | default 0)) 2097152 | int64 -}}
  {{- if lt $half 256 -}}
    {{- fail (printf "resources.limits.memory is %s, and the server needs a limit of at least 512Mi" $limit) -}}
  {{- end -}}
  {{- printf "%dMi" $half -}}
{{- end -}}
{{- end }}
