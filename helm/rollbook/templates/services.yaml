apiVersion: v1
kind: Service
metadata:
  name: {{ include "rollbook.name" . }}
  labels:
    {{- include "rollbook.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "rollbook.selectorLabels" . | nindent 4 }}
  ports:
    - name: grpc
      port: 7655
      targetPort: grpc
      appProtocol: {{ ternary "kubernetes.io/h2c" "tls" (empty .Values.tls.existingSecret) }}
    - name: http
      port: 7656
      targetPort: http
      appProtocol: {{ ternary "http" "https" (empty .Values.tls.existingSecret) }}
---
# Gives each pod a name of its own, for the other replicas and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rollbook.name" . }}-peers
  labels:
    {{- include "rollbook.labels" . | nindent 4 }}
    app.kubernetes.io/component: peers
spec:
  clusterIP: None
  # A name that came and went with readiness would linger in DNS caches as unknown.
  publishNotReadyAddresses: true
  selector:
    {{- include "rollbook.selectorLabels" . | nindent 4 }}
  ports:
    - name: grpc
      port: 7655
      targetPort: grpc
    - name: http
      port: 7656
      targetPort: http
