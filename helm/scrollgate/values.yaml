# Only kafka.bootstrapServers and auth.existingSecret are required. docs/kubernetes.md explains how to install
# the chart, and docs/glossary.md defines terms such as lane, worker and gateway.

kafka:
  # Kafka's bootstrap servers as HOST:PORT, either in one comma-separated string or as a list. Required.
  bootstrapServers: ""
  # The prefix of every topic name, consumer group and transactional id.
  topicPrefix: scrollgate
  # The number of lanes. Tenants are divided among the lanes and each lane has one writer, so this is the number
  # of writers that work in parallel. After the first start, only a move changes it. See docs/backups.md.
  lanes: 12
  tls:
    # Connects to Kafka with TLS.
    enabled: false
    # The name of a Secret whose key ca.crt holds the CA certificate to trust. If empty, the system's
    # certificate authorities are trusted.
    caSecret: ""
    # For mutual TLS, the name of a Secret with the client's certificate and private key in tls.crt and tls.key.
    clientSecret: ""
  # docs/managed-kafka.md has examples for Confluent Cloud and Amazon MSK.
  sasl:
    # The mechanism, and the values that it needs:
    #   PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512: username and existingSecret.
    #   OAUTHBEARER: oidc.tokenEndpointUrl, oidc.clientId and existingSecret.
    #   AWS_MSK_IAM: tls.enabled, and an IAM role for the ServiceAccount.
    mechanism: ""
    username: ""
    # The name of the Secret that holds the password or the OIDC client secret, and its key in that Secret.
    existingSecret: ""
    passwordKey: password
    # The OpenID Connect provider that issues the tokens for OAUTHBEARER.
    oidc:
      tokenEndpointUrl: ""
      clientId: ""
      # The scopes to request, separated by spaces.
      scope: ""
      # SASL extensions, such as Confluent Cloud's logicalCluster and identityPoolId.
      extensions: {}
      # The name of a Secret whose key ca.crt holds the CA certificate of the token endpoint. If empty, the
      # system's certificate authorities are trusted.
      caSecret: ""
    # The cluster's region, for AWS_MSK_IAM. If empty, it is taken from the bootstrap servers' names.
    awsRegion: ""
  # Additional librdkafka properties. If a value has the form file:PATH, the real value is read from that file,
  # which you can mount with extraVolumes and extraVolumeMounts.
  properties: {}
  # Settings for the topics that scrollgate creates, such as replication.factor: 3. A setting whose value is ""
  # is never sent to Kafka.
  topicSettings: {}

auth:
  # The name of a Secret with the bearer tokens that your own services use. Required. To rotate a token, put
  # several tokens in its key, separated by commas.
  existingSecret: ""
  # The key of the admin token, which is valid for /admin and /ingest.
  adminTokenKey: admin-token
  # The key of the ingest token, which is valid only for /ingest. The Secret need not have this key, because the
  # admin token also works for /ingest.
  ingestTokenKey: ingest-token
  # People and services with tokens of their own. Each has a role, which is admin or support, and the key of its
  # token in existingSecret. See docs/operators.md. For example:
  #   helpdesk: {role: support, tokenKey: helpdesk-token}
  operators: {}
  # Lets tenants authenticate with JWTs that you issue. Set jwks_url, issuer, audience, tenant_claim and,
  # optionally, audience_claim, collections_claim, collections_required and projection_claim. See
  # docs/security.md.
  jwt: {}
  # Lets an HTTP endpoint of yours validate tenants' credentials. Set url. See docs/security.md.
  forward: {}

# Collections that every pod creates or updates when it starts. This never shortens the history or the
# tombstone_retention of an existing collection. For example:
#   customers: {}
#   invoices: {id_field: number, history: 30d}
#   people: {private: true, projections: {basic: {exclude: [/email]}}}
#   plans: {schema: {required: [id, name]}, schema_mode: warn}
collections: {}

# Sources from which the workers fetch changes, as described in docs/sources.md. If a source refers to
# environment variables, define them in ingest.extraEnv. For example:
#   app:
#     kind: postgres
#     url_env: DATABASE_URL
#     tables:
#       customers: {collection: customers, tenant: /account_id, fields: [id, name]}
#   invoices: {kind: debezium, topic: billing.public.invoices, collection: invoices, tenant: /account_id}
sources: {}

# The URL at which tenants reach the gateways, with which links to the portal start. If empty, it is taken from
# ingress.host or the first of httpRoute.hostnames.
publicUrl: ""
# The look of the tenant portal. Set any of name, logo, color and frame_origins. See docs/portal.md.
portal: {}
# How long events are kept, such as 90d or forever. If empty, they are kept for 365 days.
eventRetention: ""

# Copies of the lanes in an object store, from which a pod with an empty cache starts faster. See docs/snapshots.md.
snapshots:
  # s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///DIRECTORY. If empty, snapshots are off.
  url: ""
  # How often each lane is saved. If empty, every 6h.
  interval: ""
  # The age at which a snapshot is removed, even if there is no newer one. If empty, 3d.
  retention: ""
  # Settings of the store that are not secret, as environment variables. For example:
  #   AWS_REGION: eu-west-1
  env: {}
  # The name of a Secret whose keys become environment variables, such as AWS_ACCESS_KEY_ID and
  # AWS_SECRET_ACCESS_KEY. Leave it empty if the ServiceAccount has a cloud identity.
  existingSecret: ""

# Limits for each tenant on each gateway. 0 disables a limit.
quotas:
  requestsPerSecond: 500
  # Open streams and long polls.
  streams: 100
# For how long a consumer is listed after its last read, such as 90d. Empty means 30d, and 0s turns the
# tracking of consumers off.
consumerRetention: ""
# How long to wait for a stopped worker to return, before other workers make new standby copies of its lanes.
# Empty means 5m.
standbyDelay: ""
# The origins of the web pages that may read feeds, such as https://app.example.com.
corsOrigins: []
# CIDR ranges that hints (webhooks to tenants) may be sent to, in addition to public addresses.
hintsAllowNetworks: []

log:
  # json or text.
  format: json
  # What is logged: a level, or a filter such as info,scrollgate_log=debug.
  filter: info
tracing:
  # The URL of an OTLP/HTTP collector, such as http://otel-collector:4318. If empty, no traces are sent.
  endpoint: ""
  # The fraction of traces that are sampled. If one of your services sends a traceparent header, the sampling
  # decision in that header applies instead.
  sampleRatio: 0.01

# No image is published. Build one from deploy/Dockerfile, and push it to a registry that your cluster can
# pull from.
image:
  repository: scrollgate
  # If empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The workers, which accept changes at /ingest, write them to the feeds, and run the sources. Each lane is stored
# by two of them, so with N replicas each stores about 2/N of the versions. With any source but `changes`, each
# stores every lane.
ingest:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  # Scales the pods by CPU utilisation. When it is enabled, replicas is ignored.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 6
    targetCPUUtilizationPercentage: 70
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1
  # Storage for the pod's local copy of the data in Kafka. A pod that loses its cache rebuilds it from Kafka, so
  # no data is lost, but a pod that keeps it restarts much faster.
  cache:
    # If true, the workload is a StatefulSet with a persistent volume for each pod. If false, it is a Deployment
    # with an emptyDir.
    persistent: false
    # The size of the volume, or the size limit of the emptyDir. If empty, a volume has 20Gi and an emptyDir has
    # no limit.
    size: ""
    storageClassName: ""
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  # If empty, the pods are spread over zones and nodes where possible.
  topologySpreadConstraints: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# The gateways, which serve the feeds, the admin routes and the console, and send hints. Apart from shards, the
# values have the same meaning as under ingest.
gateway:
  # The number of shards, at most kafka.lanes. Each shard holds a subset of the lanes. It is a separate workload,
  # and all the values below, including replicas, apply to each shard.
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

# A CronJob that runs `scrollgate scrub`, so that Kafka removes the bytes of erased objects. See docs/erasure.md.
# Its pod has the environment, volumes and nodes that are set under ingest. With prometheusRule.enabled, an alert
# fires when no run has succeeded for 36 hours. That alert needs kube-state-metrics.
scrub:
  enabled: false
  # Run it at least once a day.
  schedule: "17 3 * * *"
  # A run fails if Kafka still has records that were erased longer ago than this.
  maxAge: 25d
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# A CronJob that runs `scrollgate export` into an object store. See docs/backups.md.
backup:
  enabled: false
  # s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH. Each run adds a file, and none is removed.
  url: ""
  schedule: "47 2 * * *"
  # The age of the last backup at which the alert ScrollgateBackupTooOld fires.
  maxAge: 30h
  # Settings of the store that are not secret, and the Secret with its credentials, as under snapshots.
  env: {}
  existingSecret: ""
  # The limit on the volume that holds the file until it is uploaded. If empty, there is none.
  scratchSize: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# Keeps a new deployment from serving tenants and accepting changes until `scrollgate import` is complete. Its pods
# are ready meanwhile, but answer tenants and writers with 503. See docs/backups.md.
awaitImport: false

# How long a Deployment's rollout waits for a new pod to rebuild its cache. No probe kills the pod in that time.
progressDeadlineSeconds: 7200
# How long a terminating pod keeps serving before it gets SIGTERM, so that load balancers have time to remove it.
preStopSeconds: 5
# Must be at least preStopSeconds plus 25, so that the pod has time to finish the requests in progress.
terminationGracePeriodSeconds: 35

# The defaults of these two security contexts meet the restricted Pod Security level.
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
  # The name of an existing ServiceAccount. If empty, the chart creates one, which has no permissions.
  name: ""
  # For AWS_MSK_IAM with IAM roles for service accounts, set eks.amazonaws.com/role-arn here.
  annotations: {}

# The Service for the gateways' public listener, which tenants use. The Services for the private listeners are
# always of type ClusterIP.
service:
  type: ClusterIP
  annotations: {}

# Enable either ingress or httpRoute (Gateway API) to expose scrollgate outside the cluster. Both expose only
# public listeners: that of the gateways and, if a shim needs to receive webhooks, that of the workers.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # These annotations configure ingress-nginx for streams and long polls. With another controller, set an idle
  # timeout of more than 60 s.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "90"
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []

# Restricts who may connect to the pods. Both lists have the format of `from` in a NetworkPolicy.
networkPolicy:
  enabled: false
  # Who may connect to the public listener. If empty, everyone may.
  publicFrom: []
  # Who may connect to the private listener. List Prometheus, and your services that call /ingest or /admin.
  # If empty, every pod in the release's namespace may.
  privateFrom: []

# serviceMonitor scrapes the metrics, and prometheusRule installs the alerts. Both need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  # The URL of your copy of docs/runbook.md. Each alert links to its own entry on that page.
  runbookUrl: docs/runbook.md
# Creates a ConfigMap with the Grafana dashboard, labelled so that Grafana's dashboard sidecar loads it.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# Replaces the name that every resource's name starts with. By default it is derived from the release's name.
fullnameOverride: ""
