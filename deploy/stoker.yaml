# Generated from the Helm chart by `make generate`. Do not edit. docs/install.md shows its use.
apiVersion: v1
kind: Namespace
metadata:
  name: stoker-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stoker
  namespace: "stoker-system"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.2.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: operator
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stoker
  namespace: "stoker-system"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.2.0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stoker-stoker-system
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.2.0"
rules:
  # `delete` serves ttlSecondsAfterFinished.
  - apiGroups: [stoker.dev]
    resources: [encodejobs, trainjobs]
    verbs: [get, list, watch, delete]
  - apiGroups: [stoker.dev]
    resources: [encodejobs/status, trainjobs/status]
    verbs: [patch]
  # Some clusters ask this of whoever sets a blocking owner reference.
  - apiGroups: [stoker.dev]
    resources: [encodejobs/finalizers, trainjobs/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stoker-stoker-system-view
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.2.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [stoker.dev]
    resources: [encodejobs, trainjobs, encodejobs/status, trainjobs/status]
    verbs: [get, list, watch]
---
# Whoever has `edit` may already create pods, and a job gives nothing more. `admin` includes `edit`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stoker-stoker-system-edit
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.2.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [stoker.dev]
    resources: [encodejobs, trainjobs]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stoker-stoker-system
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: stoker-stoker-system
subjects:
  - kind: ServiceAccount
    name: stoker
    namespace: "stoker-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stoker-election
  namespace: "stoker-system"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.2.0"
rules:
  # RBAC cannot limit `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [stoker]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stoker-election
  namespace: "stoker-system"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: stoker-election
subjects:
  - kind: ServiceAccount
    name: stoker
    namespace: "stoker-system"
---
apiVersion: v1
kind: Service
metadata:
  name: stoker
  namespace: "stoker-system"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker
  namespace: "stoker-system"
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: "stoker"
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.2.0"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: "stoker"
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stoker
        app.kubernetes.io/instance: "stoker"
        app.kubernetes.io/component: operator
        app.kubernetes.io/version: "0.2.0"
      annotations:
        prometheus.io/path: /metrics
        prometheus.io/port: "8080"
        prometheus.io/scrape: "true"
    spec:
      serviceAccountName: stoker
      # Otherwise the Service named stoker would set STOKER_PORT to an address.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: stoker
              app.kubernetes.io/instance: "stoker"
              app.kubernetes.io/component: operator
      containers:
        - name: operator
          image: "registry.example.com/stoker-operator:0.2.0"
          imagePullPolicy: IfNotPresent
          env:
            - name: STOKER_WORKER_IMAGE
              value: "registry.example.com/stoker-worker:0.2.0"
            - name: STOKER_AGENT_IMAGE
              value: "registry.example.com/stoker-operator:0.2.0"
            - name: STOKER_NAMESPACES
              value: ""
            - name: STOKER_WORKER_DEFAULTS
              value: "{\"env\":[],\"imagePullPolicy\":\"IfNotPresent\",\"imagePullSecrets\":[],\"podTemplate\":{}}"
            - name: STOKER_NETWORK_POLICY
              value: "false"
            - name: STOKER_LOG_LEVEL
              value: INFO
            - name: STOKER_LEASE_NAME
              value: stoker
            - name: STOKER_LEASE_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: STOKER_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: USER
              value: stoker
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          # /healthz fails when a watch or the reconcile loop has died.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 5
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
