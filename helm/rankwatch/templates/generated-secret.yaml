{{- /* What the user has named no Secret for. Each value is read back, so an upgrade keeps it. */}}
{{- $name := include "rankwatch.generated" . }}
{{- $wanted := dict
  "token" (and .Values.api.requireToken (not .Values.api.existingSecret))
  "redis-password" (not .Values.redis.url)
  "signing-secret" (and .Values.signing.enabled (not .Values.signing.existingSecret)) }}
{{- $data := get (lookup "v1" "Secret" .Release.Namespace $name) "data" | default dict }}
{{- range $key, $needed := $wanted }}
{{- if and $needed (not (hasKey $data $key)) }}
{{- $_ := set $data $key (randAlphaNum 40 | b64enc) }}
{{- end }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rankwatch.metadata" (list $ "generated") | nindent 2 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
