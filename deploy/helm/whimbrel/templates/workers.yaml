{{- $labels := include "whimbrel.labels" (list . "worker") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "whimbrel.name" . }}-worker
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not .Values.autoscale.enabled }}
  replicas: {{ .Values.worker.replicas }}
  {{- end }}
  # A new worker is there to take the results of each that is replaced.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  minReadySeconds: 5
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "whimbrel.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ .Values.worker.terminationGracePeriodSeconds }}
      nodeSelector: {{ toJson .Values.worker.nodeSelector }}
      tolerations: {{ toJson .Values.worker.tolerations }}
      containers:
        - name: worker
          {{- include "whimbrel.container" . | nindent 10 }}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- range .Values.worker.env }}
            - {{ toJson . }}
            {{- end }}
          args:
            - worker
            - {{ include "whimbrel.address" . }}
            - --name=$(POD_NAME)
            - --worker-port=8788
            - --local-directory=/spill
            # It keeps its results for as long as the scheduler's pod takes to come back.
            - --death-timeout=0
            {{- range .Values.worker.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: worker, containerPort: 8788}
          # It listens once it has reached its scheduler. A worker that hangs is dropped by the scheduler.
          readinessProbe:
            tcpSocket: {port: worker}
            periodSeconds: 5
          resources: {{ toJson .Values.worker.resources }}
          volumeMounts:
            - {name: spill, mountPath: /spill}
      volumes:
        - name: spill
          emptyDir: {sizeLimit: {{ .Values.worker.spill | quote }}}
