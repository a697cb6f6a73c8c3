{{- define "stoker.name" -}}
{{- contains "stoker" .Release.Name | ternary .Release.Name (printf "%s-stoker" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{/* For objects outside the release's namespace, where another release may have the same name. */}}
{{- define "stoker.globalName" -}}
{{ include "stoker.name" . }}-{{ .Release.Namespace }}
{{- end }}

{{- define "stoker.selector" -}}
app.kubernetes.io/name: stoker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "stoker.labels" -}}
{{ include "stoker.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "stoker.monitorLabels" -}}
{{ merge (dict) .Values.monitoring.labels (include "stoker.labels" . | fromYaml) | toYaml }}
{{- end }}

{{/* Takes the root context and a target: "operator" or "worker". */}}
{{- define "stoker.image" -}}
{{- $root := first . -}}
{{- with $root.Values.image.registry }}{{ trimSuffix "/" . }}/{{ end -}}
stoker-{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}

{{- define "stoker.serviceAccountSubject" -}}
- kind: ServiceAccount
  name: {{ include "stoker.name" . }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}
