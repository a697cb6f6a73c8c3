apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "stoker.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "stoker.name" . }}-election
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
rules:
  # RBAC cannot limit `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "stoker.name" . }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "stoker.name" . }}-election
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "stoker.name" . }}-election
subjects: {{- include "stoker.serviceAccountSubject" . | nindent 2 }}

{{- /* A Role in each listed namespace, or else one ClusterRole. */}}
{{- $kind := empty .Values.watchNamespaces | ternary "ClusterRole" "Role" }}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "stoker.globalName" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "stoker.labels" $ | nindent 4 }}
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
  {{- if $.Values.networkPolicy.enabled }}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "stoker.globalName" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "stoker.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "stoker.globalName" $ }}
subjects: {{- include "stoker.serviceAccountSubject" $ | nindent 2 }}
{{- end }}
