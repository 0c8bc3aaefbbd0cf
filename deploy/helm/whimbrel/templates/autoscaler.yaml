{{- if .Values.autoscale.enabled }}
{{- $name := printf "%s-autoscaler" (include "whimbrel.name" .) }}
{{- $workers := printf "%s-worker" (include "whimbrel.name" .) }}
{{- $labels := include "whimbrel.labels" (list . "autoscaler") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: [{{ $workers }}]
    verbs: [get, patch]
  # To mark the idle workers as the ones to delete.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "whimbrel.pod" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - name: autoscaler
          {{- include "whimbrel.container" . | nindent 10 }}
          args:
            - autoscale
            - {{ $workers }}
            - --scheduler={{ include "whimbrel.address" . }}
            - --minimum={{ .Values.autoscale.minimum }}
            - --maximum={{ .Values.autoscale.maximum }}
            - --target-duration={{ .Values.autoscale.targetDuration }}
            - --idle-time={{ .Values.autoscale.idleTime }}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
{{- end }}
