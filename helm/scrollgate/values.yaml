# Only kafka.bootstrapServers and auth.existingSecret are needed. docs/kubernetes.md is the guide.

kafka:
  # HOST:PORT, comma separated or as a list.
  bootstrapServers: ""
  # Starts the name of every topic, group and transactional id.
  topicPrefix: scrollgate
  # How many writers work in parallel. The first start fixes it for good.
  lanes: 12
  tls:
    enabled: false
    # A Secret with ca.crt. Without one, the system's authorities are trusted.
    caSecret: ""
    # For mutual TLS, a Secret with tls.crt and tls.key.
    clientSecret: ""
  sasl:
    # PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512.
    mechanism: ""
    username: ""
    # The Secret that holds the password, and its key.
    existingSecret: ""
    passwordKey: password
  # Any librdkafka property. A value of file:PATH is read from that file; see extraVolumes.
  properties: {}
  # For the topics that scrollgate makes, such as replication.factor: 3.
  topicSettings: {}

auth:
  # A Secret with the provider's bearer tokens. Each key may hold several, comma separated.
  existingSecret: ""
  adminTokenKey: admin-token
  # May be missing from the Secret, because the admin token also works for ingest.
  ingestTokenKey: ingest-token
  # Lets tenants use your JWTs: jwks_url, issuer, audience, tenant_claim and collections_claim.
  jwt: {}
  # Lets an endpoint of yours judge tenants' credentials: url.
  forward: {}

# Made or updated at every start. A duration is never shortened this way.
#   customers: {}
#   invoices: {id_field: number, history: 30d}
collections: {}

# As in docs/sources.md and docs/shim.md. Give the variables that they name in ingest.extraEnv.
#   invoices: {kind: debezium, topic: billing.public.invoices, collection: invoices, tenant: /account_id}
sources: {}

# For each tenant on each gateway. 0 lifts one.
quotas:
  requestsPerSecond: 500
  streams: 100
# The web pages that may read feeds.
corsOrigins: []
# CIDR ranges that hints may reach, beside public addresses.
hintsAllowNetworks: []

log:
  # json or text.
  format: json
  filter: info
tracing:
  # An OTLP/HTTP collector, such as http://otel-collector:4318. Without one, no traces are sent.
  endpoint: ""
  # The share of traces that are kept, of those that the provider's traceparent does not decide.
  sampleRatio: 0.01

# Build it from deploy/Dockerfile, and push it where your cluster can pull it.
image:
  repository: scrollgate
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Takes and decides changes.
ingest:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  # Scales by CPU, and then replicas is not used.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 6
    targetCPUUtilizationPercentage: 70
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1
  # The local copy of the log. It is only a cache, but a pod that keeps it restarts quickly.
  cache:
    # Makes the workload a StatefulSet with a volume for each pod, in place of an emptyDir.
    persistent: false
    # The volume's size, or the emptyDir's limit. A volume has 20Gi by default, and an emptyDir no limit.
    size: ""
    storageClassName: ""
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  # Without any, pods are spread over zones and nodes as far as possible.
  topologySpreadConstraints: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# Serves feeds, hints, the admin routes and the console. The values mean the same as above.
gateway:
  # Each shard holds its share of the lanes, and is a workload of its own with all the values below.
  shards: 1
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    targetCPUUtilizationPercentage: 70
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1
  cache:
    persistent: false
    size: ""
    storageClassName: ""
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  topologySpreadConstraints: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# How long a rollout waits for a pod to rebuild its cache. No probe kills it meanwhile.
progressDeadlineSeconds: 7200
# A pod keeps serving for this long after it is told to go, until load balancers have dropped it.
preStopSeconds: 5
# Must be at least preStopSeconds plus 25, for the drain.
terminationGracePeriodSeconds: 35

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

serviceAccount:
  # An existing one. Without it the chart makes one, which has no rights.
  name: ""
  annotations: {}

# The Service of the public listener. Those of the private listeners are always ClusterIP.
service:
  type: ClusterIP
  annotations: {}

# Either of these exposes the public listeners, and nothing else: the gateways', and with a shim the workers'.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # These let streams through ingress-nginx. Other controllers need an idle timeout above 60 s.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "90"
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []

# Limits who may connect. Peers are spelled as in a NetworkPolicy's `from`.
networkPolicy:
  enabled: false
  # Without any, everyone may reach the public listener.
  publicFrom: []
  # Your services that write or administer, and Prometheus. Without any, the release's namespace.
  privateFrom: []

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  # Where you keep docs/runbook.md. Each alert links to its entry there.
  runbookUrl: docs/runbook.md
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

fullnameOverride: ""
