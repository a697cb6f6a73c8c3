{{- if .Values.rbac.aggregate -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "stoker.globalName" . }}-view
  labels:
    {{- include "stoker.labels" . | nindent 4 }}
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
  name: {{ include "stoker.globalName" . }}-edit
  labels:
    {{- include "stoker.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [stoker.dev]
    resources: [encodejobs, trainjobs]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
