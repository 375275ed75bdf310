{{- if .Values.podDisruptionBudget.enabled }}
{{- range $component := list "worker" "api" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rankwatch.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.podDisruptionBudget.maxUnavailable }}
  # Workers that wait for Kafka must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rankwatch.selectorLabels" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
