apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "rollbook.name" . }}
  labels:
    {{- include "rollbook.labels" . | nindent 4 }}
spec:
  # The store is on this replica's own volume, which a second replica could not read.
  replicas: 1
  serviceName: {{ include "rollbook.name" . }}
  selector:
    matchLabels:
      {{- include "rollbook.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rollbook.labels" . | nindent 8 }}
      {{- with .Values.auth.token }}
      annotations:
        # The server reads its token at start, so a new one must replace the pod.
        checksum/token: {{ toString . | sha256sum | quote }}
      {{- end }}
    spec:
      # A Service named rollbook would set ROLLBOOK_PORT=tcp://..., which the server reads as its --port.
      enableServiceLinks: false
      containers:
        - name: rollbook
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [rollbook, serve, --store, /data, --host, 0.0.0.0]
          env:
            - name: ROLLBOOK_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ include "rollbook.name" . }}
                  key: token
          ports:
            - name: grpc
              containerPort: 7655
            - name: http
              containerPort: 7656
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
          # Recovering journals after a crash may take longer than the liveness probe would wait.
          startupProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 2
            failureThreshold: 300
          volumeMounts:
            - name: data
              mountPath: /data
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size }}
