{{- $monitor := .Values.monitoring.serviceMonitor }}
{{- if $monitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "rollbook.name" . }}
  labels:
    {{- include "rollbook.labelsWith" (list . $monitor.labels) | nindent 4 }}
spec:
  # One Service of the two, or every pod would be scraped twice.
  selector:
    matchLabels:
      {{- include "rollbook.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: peers
  endpoints:
    - port: http
      interval: {{ $monitor.interval }}
      {{- with (include "rollbook.tokens" . | fromYaml).ROLLBOOK_METRICS_TOKEN }}
      authorization:
        type: Bearer
        credentials: {name: {{ quote .secret }}, key: {{ quote .key }}}
      {{- end }}
      {{- if .Values.tls.existingSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "rollbook.tlsName" . | quote }}
        ca:
          secret:
            name: {{ quote .Values.tls.existingSecret }}
            key: {{ .Values.tls.caKey | default "tls.crt" | quote }}
      {{- end }}
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ include "rollbook.job" . | quote }}
        # A pod keeps its name through a restart, and not its address.
        - action: replace
          targetLabel: instance
          sourceLabels: [__meta_kubernetes_pod_name]
{{- end }}
