apiVersion: v1
kind: Service
metadata:
  name: {{ include "rollbook.name" . }}
  labels:
    {{- include "rollbook.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "rollbook.selectorLabels" . | nindent 4 }}
  ports:
    - name: grpc
      port: 7655
      targetPort: grpc
    - name: http
      port: 7656
      targetPort: http
