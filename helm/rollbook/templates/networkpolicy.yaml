{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "rollbook.name" . }}
  labels:
    {{- include "rollbook.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rollbook.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "rollbook.selectorLabels" . | nindent 14 }}
      ports:
        - port: 7655
    {{- /* A rule with an empty `from` would admit everyone, so an empty list makes no rule. */}}
    {{- with .Values.networkPolicy.clients }}
    - from:
        {{- toYaml . | nindent 8 }}
      ports:
        - port: 7655
        - port: 7656
    {{- end }}
    {{- with .Values.networkPolicy.monitors }}
    - from:
        {{- toYaml . | nindent 8 }}
      ports:
        - port: 7656
    {{- end }}
{{- end }}
