{{- range include "rollbook.tokens" . | fromYaml }}
{{- if .isOurs }}
{{- /* A new token at each upgrade would lock out the trainers that are recording. */}}
{{- $installed := lookup "v1" "Secret" $.Release.Namespace .secret | dig "data" .key "" | b64dec }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ .secret }}
  labels:
    {{- include "rollbook.labels" $ | nindent 4 }}
type: Opaque
data:
  {{ .key }}: {{ coalesce .given $installed (randAlphaNum 40) | b64enc | quote }}
{{- end }}
{{- end }}
