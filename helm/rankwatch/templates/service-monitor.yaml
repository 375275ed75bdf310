{{- if .Values.serviceMonitor.enabled }}
{{- $metadata := include "rankwatch.metadata" (list . "api") | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- merge $metadata (dict "labels" .Values.serviceMonitor.labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rankwatch.selectorLabels" (list . "api") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with include "rankwatch.tokenSecret" . }}
      authorization:
        type: Bearer
        credentials: {name: {{ quote . }}, key: token}
      {{- end }}
{{- end }}
