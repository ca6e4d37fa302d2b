{{- if not .Values.serviceAccount.existingName }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "rollbook.name" . }}
  labels:
    {{- include "rollbook.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
