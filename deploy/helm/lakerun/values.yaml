image:
  # Required. Build the image from the Dockerfile and push it to your registry.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Unused while the autoscaler is on.
replicas: 2

# Required. An s3, gs, abfs or hdfs URI, or a folder under /data with `persistence`.
warehouse: ""
# More prefixes under which clients may name paths, by the same rule.
allow: []

ledger:
  # Required. postgres://USER@HOST/DATABASE with no password, or sqlite:///data/ledger.db with `persistence`.
  url: ""
  # The Secret that holds the PostgreSQL password, and its key there.
  passwordSecret: ""
  passwordKey: password

# A volume claim, mounted at /data.
persistence:
  enabled: false
  # If empty, the chart makes a claim, which outlives the release.
  existingClaim: ""
  # Several replicas need ReadWriteMany. Set it for an existing claim too.
  accessMode: ReadWriteOnce
  size: 10Gi
  storageClass: ""

tls:
  # A Secret with tls.crt and tls.key.
  secret: ""
  # none, required or optional. Client certificates are checked against that Secret's ca.crt.
  clientCertificates: none

auth:
  # A Secret whose key `tokens` is the tokens file.
  tokensSecret: ""
  # The keys of [auth.jwt]: jwks, issuer, audience, ...
  jwt: {}
  # With no tokens, JWTs or client certificates, lets whoever reaches the port do everything.
  allowUnauthenticated: false

# The rest of the TOML file: principals, limits, profiles, catalogs, default_catalog, tables, sources and pipes.
# It goes into a ConfigMap, so give a secret as "${VARIABLE}" or {file: /etc/lakerun/secrets/NAME/KEY}.
config: {}

# Secrets whose keys become environment variables, such as AWS_ACCESS_KEY_ID.
envSecrets: []
# Secrets that are mounted at /etc/lakerun/secrets/NAME.
fileSecrets: []
# More variables, as in a container's `env`: OTEL_EXPORTER_OTLP_ENDPOINT, AWS_REGION, ...
env: []

memory:
  # For rows, in Mi or Gi. The container requests, and is limited to, the budget, the headroom and 256Mi.
  budget: 1Gi
  headroomPercent: 50

cpu:
  request: 1
  # No limit if empty.
  limit: ""

spill:
  # In Mi, Gi or Ti.
  size: 20Gi
  # Gives each pod a volume of this class. If empty, pods spill to their node's disk.
  storageClass: ""

shutdown:
  # How long a pod still takes connections, while the cluster stops sending it any.
  delaySeconds: 5
  # How long attempts and commits in progress then get.
  graceSeconds: 25

log:
  format: json
  # As LAKERUN_LOG.
  filter: ""

# "[::]" on an IPv6 cluster.
listenHost: 0.0.0.0

service:
  type: ClusterIP
  port: 50051
  # Adds the HTTP port, with the Iceberg REST catalog, under this number. Whoever reaches it can read the metrics.
  # With 0, that port is on the headless Service only.
  httpPort: 0
  annotations: {}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Of cpu.request.
  cpuPercent: 70
  # More entries for the autoscaler's `metrics`.
  metrics: []

# Made when there can be several replicas.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator. Their labels are those that your Prometheus selects by.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

serviceAccount:
  # If empty, the chart makes one.
  existing: ""
  # Gives pods the account's token and the cluster's authority, with which auth.jwt fetches the cluster's key set.
  mountToken: false
  # For a cloud's workload identity.
  annotations: {}

# Null leaves the choice to the platform, as OpenShift requires.
userId: 65532

podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# If empty, replicas prefer different nodes.
topologySpreadConstraints: []
