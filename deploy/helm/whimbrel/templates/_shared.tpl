{{- define "whimbrel.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "whimbrel.secret" -}}
{{ .Values.existingSecret | default (include "whimbrel.name" .) }}
{{- end }}

{{- define "whimbrel.address" -}}
{{ .Values.protocol }}://{{ include "whimbrel.name" . }}-scheduler:8786
{{- end }}

{{/* Takes the root context and the component's name. */}}
{{- define "whimbrel.labels" -}}
app.kubernetes.io/name: whimbrel
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "whimbrel.pod" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
# Variables for each Service would begin with the release's name, which may be WHIMBREL.
enableServiceLinks: false
# The first process of a container reaps no orphans. With this, that is the pause container, which does.
shareProcessNamespace: true
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  fsGroup: 1000
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* It ends inside the list of variables, so that a container can add more. */}}
{{- define "whimbrel.container" -}}
image: {{ required "set image to one that was built from deploy/Dockerfile" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
command: [whimbrel]
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
env:
  - name: WHIMBREL_SECRET
    valueFrom: {secretKeyRef: {name: {{ include "whimbrel.secret" . | quote }}, key: secret}}
{{- end }}
