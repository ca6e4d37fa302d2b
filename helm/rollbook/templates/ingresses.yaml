{{- $s := ternary "" "S" (empty .Values.tls.existingSecret) }}
{{- /* A Record call is one request that lasts as long as its run, so its body has no limit. */}}
{{- $nginx := dict
  "grpc" (dict "nginx.ingress.kubernetes.io/backend-protocol" (print "GRPC" $s) "nginx.ingress.kubernetes.io/proxy-body-size" "0")
  "http" (dict "nginx.ingress.kubernetes.io/backend-protocol" (print "HTTP" $s))
}}
{{- range $port, $annotations := $nginx }}
{{- $route := get $.Values.ingress $port }}
{{- if $route.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "rollbook.name" $ }}-{{ $port }}
  labels:
    {{- include "rollbook.labels" $ | nindent 4 }}
  annotations:
    {{- mergeOverwrite $annotations ($route.annotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- with $.Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $route.tlsSecret }}
  tls:
    - hosts: [{{ quote $route.host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $route.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "rollbook.name" $ }}
                port:
                  name: {{ $port }}
{{- end }}
{{- end }}
