image:
  # Where `make push REGISTRY=...` put stoker-operator and stoker-worker.
  registry: ""
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent

# For the operator and for every worker, so each job's namespace needs these Secrets too.
imagePullSecrets: []  # - name: registry-login

# The namespaces whose jobs this release runs. Empty means all of them, through a ClusterRole.
watchNamespaces: []

crds:
  # Install and upgrade the CRDs with the release. Uninstalling keeps them, and so every job.
  install: true

rbac:
  # Let Kubernetes' own view, edit and admin roles cover jobs.
  aggregate: true

operator:
  # A whole image reference, in place of the one made from `image`.
  image: ""
  # One leads and the others stand by.
  replicas: 2
  logLevel: INFO
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  podSecurityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Defaults for every job's pods. A job's own settings go over them.
workers:
  # A whole image reference, in place of the one made from `image`.
  image: ""
  env: []  # - {name: NCCL_SOCKET_IFNAME, value: eth0}
  podTemplate: {}  # spec: {runtimeClassName: nvidia}

networkPolicy:
  # Give each job a NetworkPolicy that lets only its own pods reach any port but the metrics one.
  enabled: false

monitoring:
  # For the selectors of your Prometheus Operator, such as {release: kube-prometheus-stack}.
  labels: {}
  interval: 15s
  # These three need the Prometheus Operator's CRDs. Plain Prometheus reads the pods' annotations.
  podMonitor: {enabled: false}
  serviceMonitor: {enabled: false}
  prometheusRule: {enabled: false}
  # ConfigMaps for Grafana's dashboard sidecar.
  dashboards:
    enabled: false
    # The release's namespace by default.
    namespace: ""
    labels: {grafana_dashboard: "1"}
    annotations: {}
