{{- $name := include "rollbook.name" . -}}
{{- /* A new token at each upgrade would lock out the trainers that are recording. */ -}}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" "" | b64dec -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "rollbook.labels" . | nindent 4 }}
type: Opaque
data:
  token: {{ coalesce .Values.auth.token $installed (randAlphaNum 40) | toString | b64enc | quote }}
