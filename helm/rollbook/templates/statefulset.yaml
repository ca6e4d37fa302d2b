{{- include "rollbook.check" . -}}
{{- $name := include "rollbook.name" . -}}
{{- $tokens := include "rollbook.tokens" . | fromYaml -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tls.existingSecret) -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels:
    {{- include "rollbook.labels" . | nindent 4 }}
  annotations:
    rollbook/fixed: {{ include "rollbook.fixed" . | quote }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ $name }}-peers
  # Replicas do not depend on each other, so one whose volume is stuck must not keep the rest from starting.
  podManagementPolicy: Parallel
  # A volume may hold acknowledged batches that a drain could not flush.
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: Retain
    whenScaled: Retain
  selector:
    matchLabels:
      {{- include "rollbook.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rollbook.labelsWith" (list . .Values.podLabels) | nindent 8 }}
      annotations:
        {{- /* The server reads its tokens at start, so a new one must replace the pod. */}}
        {{- merge (dict "checksum/tokens" (toJson $tokens | sha256sum)) (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      # A Service named rollbook would set ROLLBOOK_PORT=tcp://..., which the server reads as its --port.
      enableServiceLinks: false
      serviceAccountName: {{ .Values.serviceAccount.existingName | default $name | quote }}
      # The server never calls Kubernetes. A cloud's identity comes in a volume of its own.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not .Values.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "rollbook.selectorLabels" . | nindent 20 }}
      {{- end }}
      containers:
        - name: rollbook
          image: "{{ .Values.image.repository }}:{{ include "rollbook.text" .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [rollbook, serve, --store, {{ include "rollbook.store" . | quote }}, --host, 0.0.0.0]
          env:
            {{- include "rollbook.environment" . | trim | nindent 12 }}
          ports:
            - name: grpc
              containerPort: 7655
            - name: http
              containerPort: 7656
          # Recovering journals after a crash may take longer than the liveness probe would wait.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          # A busy server is slow to answer, and a restart would only add to its work.
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          # A server that cannot start says why in its last line, which `kubectl describe` then shows.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tls.existingSecret }}
            - {name: tls, mountPath: /etc/rollbook/tls, readOnly: true}
            {{- end }}
            {{- if .Values.s3.caConfigMap }}
            - {name: s3-ca, mountPath: /etc/rollbook/s3, readOnly: true}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        {{- with .Values.tls.existingSecret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- with .Values.s3.caConfigMap }}
        - name: s3-ca
          configMap:
            name: {{ quote . }}
        {{- end }}
  # Nothing here may vary between versions of the chart, not even a label. Kubernetes adds the selector's itself.
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size }}
