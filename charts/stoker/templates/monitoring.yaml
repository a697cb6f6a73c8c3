{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "stoker.name" . }}-workers
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stoker.monitorLabels" . | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/managed-by: stoker
      app.kubernetes.io/component: worker
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.interval }}
{{- end }}
{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "stoker.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stoker.monitorLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "stoker.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitoring.interval }}
{{- end }}
{{- if $monitoring.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "stoker.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stoker.monitorLabels" . | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "stoker.globalName" $ }}-{{ base $path | trimPrefix "stoker-" | trimSuffix ".json" | lower }}
  namespace: {{ $monitoring.dashboards.namespace | default $.Release.Namespace | quote }}
  labels: {{- merge (dict) $monitoring.dashboards.labels (include "stoker.labels" $ | fromYaml) | toYaml | nindent 4 }}
  annotations: {{- toYaml $monitoring.dashboards.annotations | nindent 4 }}
data: {{- ($.Files.Glob $path).AsConfig | nindent 2 }}
{{- end }}
{{- end }}
