{{- if not .Values.existingSecret }}
{{- $name := include "whimbrel.name" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name | quote }}
  labels: {{- include "whimbrel.labels" (list . "secret") | nindent 4 }}
data:
  secret: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "secret" (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
