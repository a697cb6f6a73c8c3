{{- $operator := .Values.operator }}
{{- $operatorImage := $operator.image | default (include "stoker.image" (list . "operator")) }}
{{- $workerImage := .Values.workers.image | default (include "stoker.image" (list . "worker")) }}
{{- $workerDefaults := dict "env" .Values.workers.env "podTemplate" .Values.workers.podTemplate "imagePullSecrets" .Values.imagePullSecrets "imagePullPolicy" .Values.image.pullPolicy }}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8080" "prometheus.io/path" "/metrics" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "stoker.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
spec:
  replicas: {{ $operator.replicas }}
  selector:
    matchLabels: {{- include "stoker.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stoker.labels" . | nindent 8 }}
      annotations: {{- merge (dict) $operator.podAnnotations $scrape | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "stoker.name" . }}
      # Otherwise the Service named stoker would set STOKER_PORT to an address.
      enableServiceLinks: false
      securityContext: {{- toYaml $operator.podSecurityContext | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $operator $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "stoker.selector" . | nindent 14 }}
      containers:
        - name: operator
          image: {{ quote $operatorImage }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            - name: STOKER_WORKER_IMAGE
              value: {{ quote $workerImage }}
            - name: STOKER_AGENT_IMAGE
              value: {{ quote $operatorImage }}
            - name: STOKER_NAMESPACES
              value: {{ join "," .Values.watchNamespaces | quote }}
            - name: STOKER_WORKER_DEFAULTS
              {{- /* Doubling keeps a $(VARIABLE) for the worker's kubelet to fill in, not ours. */}}
              value: {{ toJson $workerDefaults | replace "$" "$$" | quote }}
            - name: STOKER_NETWORK_POLICY
              value: {{ quote .Values.networkPolicy.enabled }}
            - name: STOKER_LOG_LEVEL
              value: {{ $operator.logLevel }}
            - name: STOKER_LEASE_NAME
              value: {{ include "stoker.name" . }}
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
          resources: {{- toYaml $operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "stoker.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
spec:
  selector: {{- include "stoker.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
{{- if gt (int $operator.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "stoker.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "stoker.selector" . | nindent 6 }}
{{- end }}
