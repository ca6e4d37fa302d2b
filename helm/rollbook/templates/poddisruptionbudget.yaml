{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "rollbook.name" . }}
  labels:
    {{- include "rollbook.labels" . | nindent 4 }}
spec:
  # Not minAvailable, with which a lone replica would block every drain of its node. Trainers spool while it moves.
  maxUnavailable: {{ int .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rollbook.selectorLabels" . | nindent 6 }}
{{- end }}
