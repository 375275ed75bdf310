{{- if .Values.networkPolicy.enabled }}
{{- $pods := dict }}
{{- range $component := list "worker" "api" "tail" }}
{{- $labels := include "rankwatch.selectorLabels" (list $ $component) | fromYaml }}
{{- $_ := set $pods $component (dict "podSelector" (dict "matchLabels" $labels)) }}
{{- end }}
{{- $labelled := dict "namespaceSelector" dict "podSelector" (dict "matchLabels" (dict "rankwatch.io/inject" "true")) }}

{{- /* Who may connect to each component. A kubelet's probes pass any policy. */}}
{{- $peers := dict "worker" list }}
{{- $opened := or .Values.ingress.enabled .Values.serviceMonitor.enabled (ne .Values.service.type "ClusterIP") }}
{{- if or .Values.networkPolicy.apiFrom (not (and $opened (include "rankwatch.tokenSecret" .))) }}
{{- $_ := set $peers "api" (.Values.networkPolicy.apiFrom | default (list (dict "podSelector" dict))) }}
{{- end }}
{{- if not .Values.kafka.bootstrap }}
{{- $producers := .Values.networkPolicy.kafkaFrom | default (list $labelled) }}
{{- $_ := set $peers "kafka" (concat (list $pods.worker $pods.tail) $producers) }}
{{- end }}
{{- if not .Values.redis.url }}
{{- $_ := set $peers "redis" (list $pods.worker $pods.api) }}
{{- end }}

{{- range $component, $from := $peers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rankwatch.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rankwatch.selectorLabels" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  {{- with $from }}
  ingress:
    - ports:
        - port: {{ eq $component "api" | ternary "http" $component }}
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}
