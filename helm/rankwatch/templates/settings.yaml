{{- $kafka := .Values.kafka }}
{{- if and (not $kafka.bootstrap) (or $kafka.tls $kafka.saslMechanism) }}
{{- fail "the trial broker has neither TLS nor SASL: set kafka.bootstrap to your own brokers" }}
{{- end }}
{{- if and $kafka.saslMechanism (not $kafka.existingSecret) }}
{{- fail "kafka.saslMechanism needs credentials: set kafka.existingSecret to a Secret with username and password" }}
{{- end }}
{{- if and .Values.redis.existingSecret (not .Values.redis.url) }}
{{- fail "the trial Redis has a generated password: set redis.url to use redis.existingSecret" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rankwatch.metadata" (list . "settings") | nindent 2 }}
data:
  {{- include "rankwatch.settings" . | trim | nindent 2 }}
