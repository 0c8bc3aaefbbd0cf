{{- $name := printf "%s-scheduler" (include "whimbrel.name" .) }}
{{- $labels := include "whimbrel.labels" (list . "scheduler") }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: scheduler, port: 8786}
    - {name: dashboard, port: 8787}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "whimbrel.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: scheduler
          {{- include "whimbrel.container" . | nindent 10 }}
          args:
            - scheduler
            - --protocol={{ .Values.protocol }}
            - --host=0.0.0.0
            - --port=8786
            - --dashboard-address=0.0.0.0:8787
            # The top of a volume may hold lost+found.
            - --state-dir=/state/whimbrel
          ports:
            - {name: scheduler, containerPort: 8786}
            - {name: dashboard, containerPort: 8787}
          # It listens only once it has read its journal.
          startupProbe:
            httpGet: {path: /health, port: dashboard}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: dashboard}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: dashboard}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.scheduler.resources }}
          volumeMounts:
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- if not (kindIs "invalid" .Values.scheduler.storageClassName) }}
        storageClassName: {{ .Values.scheduler.storageClassName | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.scheduler.storage | quote }}}
