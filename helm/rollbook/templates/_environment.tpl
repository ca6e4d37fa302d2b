{{/* The container's `env`. */}}
{{- define "rollbook.environment" -}}
{{- range $variable, $token := include "rollbook.tokens" . | fromYaml }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: {name: {{ quote $token.secret }}, key: {{ quote $token.key }}}
{{- end }}
{{- with .Values.memory | default (include "rollbook.halfTheLimit" .) }}
- name: ROLLBOOK_MEMORY
  value: {{ include "rollbook.text" . | quote }}
{{- end }}
- name: ROLLBOOK_CACHE
  value: /data/_cache
- name: ROLLBOOK_FLUSH_SECONDS
  value: {{ quote .Values.flushSeconds }}
{{- /* Less than the grace period, so that the server ends by itself and says what is left. */}}
- name: ROLLBOOK_DRAIN_SECONDS
  value: {{ sub (int .Values.terminationGracePeriodSeconds) 15 | quote }}

{{- if .Values.tls.existingSecret }}
- name: ROLLBOOK_TLS_CERT
  value: /etc/rollbook/tls/tls.crt
- name: ROLLBOOK_TLS_KEY
  value: /etc/rollbook/tls/tls.key
{{- end }}

{{- if .Values.s3.bucket }}
- name: ROLLBOOK_JOURNAL
  value: /data/journal
- name: POD_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: ROLLBOOK_ADVERTISE
  value: $(POD_NAME).{{ include "rollbook.name" . }}-peers.{{ .Release.Namespace }}.svc:7655
{{- if .Values.tls.existingSecret }}
- name: ROLLBOOK_PEER_NAME
  value: {{ include "rollbook.tlsName" . | quote }}
{{- with .Values.tls.caKey }}
- name: ROLLBOOK_PEER_CA
  value: /etc/rollbook/tls/{{ . }}
{{- end }}
{{- end }}
{{- with .Values.s3.region }}
- name: AWS_REGION
  value: {{ quote . }}
{{- end }}
{{- with .Values.s3.endpoint }}
- name: AWS_ENDPOINT_URL
  value: {{ quote . }}
{{- end }}
{{- if .Values.s3.caConfigMap }}
- name: AWS_CA_BUNDLE
  value: /etc/rollbook/s3/ca.crt
{{- end }}
{{- with $secret := .Values.s3.existingSecret }}
{{- /* By key and not with envFrom, so that a Secret without them stops the pod and names the key. */}}
{{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
- name: {{ . }}
  valueFrom:
    secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}}
{{- end }}
{{- end }}
{{- end }}

{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}
