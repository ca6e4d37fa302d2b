image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: rollbook
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets for a private registry.
  pullSecrets: []

# More than one needs s3.bucket.
replicas: 1

# The longest that a batch waits to become Parquet. Rollbook's reader sees it at once.
flushSeconds: 900

# How long a stopping pod has to turn its journal into Parquet. What is left stays on its volume.
terminationGracePeriodSeconds: 300

auth:
  # What clients present as ROLLBOOK_TOKEN. Empty means a random one, made at install and kept by upgrades.
  token: ""
  # Or a Secret of yours that holds it. Use this with `helm template`, which cannot see the installed token.
  existingSecret: ""
  existingSecretKey: token
  # The same for ROLLBOOK_ADMIN_TOKEN, which may also delete runs and make named tokens. It has a Secret of its own,
  # to keep it from trainers.
  admin:
    # Without it, nothing can be deleted through the service.
    enabled: true
    token: ""
    existingSecret: ""
    existingSecretKey: token
  # And for the token that Prometheus presents, which may only scrape /metrics.
  metrics:
    token: ""
    existingSecret: ""
    existingSecretKey: token

tls:
  # A Secret with tls.crt and tls.key. Both ports then speak TLS.
  existingSecret: ""
  # The key in it that holds the authority, such as ca.crt. Empty means that replicas trust tls.crt itself,
  # and they may then refuse each other during the restart after a renewal.
  caKey: ""
  # A name that the certificate lists, for replicas and Prometheus to check. Empty means <service>.<namespace>.svc.
  serverName: ""

s3:
  # Empty means that the store is on the volume.
  bucket: ""
  prefix: ""
  region: ""
  # Such as https://minio.storage.svc:9000. Empty means Amazon's.
  endpoint: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Empty means the service account's identity.
  # docs/buckets.md lists the permissions that either needs.
  existingSecret: ""
  # A ConfigMap whose ca.crt has signed the endpoint's certificate. Empty means the system's authorities.
  caConfigMap: ""

# Each replica's volume: for its journal, and without S3 for the store too. An upgrade cannot change these.
persistence:
  size: 20Gi
  # Empty means the cluster's default class.
  storageClass: ""

serviceAccount:
  # One of yours. Empty means that the chart makes one, with these annotations, such as eks.amazonaws.com/role-arn.
  existingName: ""
  annotations: {}

service:
  type: ClusterIP
  annotations: {}

# The server's --memory, such as 2Gi. Empty means half of resources.limits.memory, or 1Gi if there is no limit.
memory: ""

# There is no CPU limit, because throttling delays acknowledgements.
resources:
  requests:
    cpu: "1"
    memory: 2Gi
  limits:
    memory: 4Gi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Or every start would walk the whole store.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
# Empty means that replicas prefer different nodes.
affinity: {}
priorityClassName: ""
extraEnv: []

# Each host that is set gets an Ingress. They are two because controllers take the backend's protocol from an annotation.
# Those that ingress-nginx needs are there already, and yours override them.
ingress:
  className: ""
  # For trainers and readers, as grpcs://<host>:443. Controllers speak HTTP/2 only over TLS.
  grpc:
    host: ""
    tlsSecret: ""
    annotations: {}
  # For the dashboard and /metrics, which both need a token.
  http:
    host: ""
    tlsSecret: ""
    annotations: {}

# It admits only the release's namespace until you extend the two lists. It does not restrict egress.
networkPolicy:
  enabled: false
  # NetworkPolicy peers that may reach both ports. Add your Ingress controller and the trainers' namespaces.
  clients:
    - podSelector: {}
  # Those that may reach the HTTP port alone, such as Prometheus.
  monitors: []

monitoring:
  # The `job` label that the rules and the dashboard select. Empty means <namespace>/<service>.
  job: ""
  # These two need the Prometheus Operator. Give them the labels that your Prometheus selects.
  # The ServiceMonitor has Prometheus present the token of `auth.metrics`.
  serviceMonitor:
    enabled: false
    labels: {}
    interval: 15s
  prometheusRule:
    enabled: false
    labels: {}
    # Names of alerts to leave out.
    without: []
  # A ConfigMap for Grafana's dashboard sidecar.
  grafanaDashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
