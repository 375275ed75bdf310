{{/* Short enough for a suffix, and for the hash that a StatefulSet adds to its pods' labels. */}}
{{- define "rankwatch.fullname" -}}
{{- $release := .Release.Name | replace "." "-" -}}
{{- $name := ternary $release (printf "%s-rankwatch" $release) (contains "rankwatch" $release) -}}
{{- $name = .Values.fullnameOverride | default $name -}}
{{- if gt (len $name) 46 -}}
{{- $name = printf "%s-%s" (trunc 39 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* Takes (list $ COMPONENT), as do the next two. */}}
{{- define "rankwatch.selectorLabels" -}}
app.kubernetes.io/name: rankwatch
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "rankwatch.labels" -}}
{{- $root := first . -}}
{{ include "rankwatch.selectorLabels" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "rankwatch-%s" $root.Chart.Version | replace "+" "_" | trunc 63 }}
{{- end }}

{{- define "rankwatch.metadata" -}}
name: {{ include "rankwatch.fullname" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "rankwatch.labels" . | nindent 2 }}
{{- end }}

{{/* Takes (list $ IMAGE). */}}
{{- define "rankwatch.image" -}}
{{ (last .).repository }}:{{ (last .).tag | default (first .).Chart.AppVersion }}
{{- end }}

{{/* The brokers, by a name that holds in every namespace. */}}
{{- define "rankwatch.kafkaAddress" -}}
{{- $service := printf "%s-kafka.%s" (include "rankwatch.fullname" .) .Release.Namespace -}}
{{ .Values.kafka.bootstrap | default (printf "%s.svc.%s:9092" $service .Values.clusterDomain) }}
{{- end }}

{{- define "rankwatch.redisUrl" -}}
{{ .Values.redis.url | default (printf "redis://%s-redis:6379/0" (include "rankwatch.fullname" .)) }}
{{- end }}

{{/* The ConfigMap's data. toJson, since Helm would print a large number as 1.2e+06. */}}
{{- define "rankwatch.settings" -}}
{{- $settings := dict "prefix" .Values.prefix "redis" (include "rankwatch.redisUrl" .) -}}
{{- $_ := set $settings "kafka" (include "rankwatch.kafkaAddress" .) -}}
{{- $_ = set $settings "kafka_tls" .Values.kafka.tls -}}
{{- with .Values.kafka.saslMechanism }}{{ $_ = set $settings "kafka_sasl" . }}{{ end -}}
{{- if .Values.ingress.enabled -}}
{{- $scheme := ternary "http" "https" (empty .Values.ingress.tlsSecret) -}}
{{- $_ = set $settings "public_url" (printf "%s://%s" $scheme .Values.ingress.host) -}}
{{- end -}}
{{- range $key, $value := .Values.settings }}{{ $_ = set $settings $key $value }}{{ end -}}
{{- range $key, $value := $settings }}
RANKWATCH_{{ upper $key }}: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
{{- end }}
{{- end }}

{{/* One variable from a Secret, if that is named. Takes (list SETTING SECRET KEY OPTIONAL). */}}
{{- define "rankwatch.secretEnv" -}}
{{- if index . 1 }}
- name: RANKWATCH_{{ index . 0 | upper }}
  valueFrom:
    secretKeyRef:
      name: {{ index . 1 | quote }}
      key: {{ index . 2 }}
      optional: {{ index . 3 }}
{{- end }}
{{- end }}

{{/* Takes (list $ SECRET). */}}
{{- define "rankwatch.kafkaSecrets" -}}
{{- if (first .).Values.kafka.saslMechanism }}
{{- include "rankwatch.secretEnv" (list "kafka_username" (last .) "username" false) }}
{{- include "rankwatch.secretEnv" (list "kafka_password" (last .) "password" false) }}
{{- end }}
{{- if (first .).Values.kafka.tls }}
{{- include "rankwatch.secretEnv" (list "kafka_ca" (last .) "ca.crt" true) }}
{{- end }}
{{- end }}

{{- define "rankwatch.generated" -}}
{{ include "rankwatch.fullname" . }}-generated
{{- end }}

{{/* The Secret with the API's token. Empty if the API is open. */}}
{{- define "rankwatch.tokenSecret" -}}
{{ .Values.api.existingSecret | default (ternary (include "rankwatch.generated" .) "" .Values.api.requireToken) }}
{{- end }}

{{- define "rankwatch.signingSecret" -}}
{{- if .Values.signing.enabled }}
{{- $named := .Values.signing.existingSecret }}
{{- $key := ternary "signing-secret" "secret" (empty $named) }}
{{- include "rankwatch.secretEnv" (list "signing_secret" ($named | default (include "rankwatch.generated" .)) $key false) }}
{{- end }}
{{- end }}

{{- define "rankwatch.redisSecrets" -}}
{{- if not .Values.redis.url }}
{{- include "rankwatch.secretEnv" (list "redis_password" (include "rankwatch.generated" .) "redis-password" false) }}
{{- end }}
{{- include "rankwatch.secretEnv" (list "redis_password" .Values.redis.existingSecret "password" true) }}
{{- include "rankwatch.secretEnv" (list "redis_sentinel_password" .Values.redis.existingSecret "sentinel-password" true) }}
{{- if hasPrefix "rediss:" .Values.redis.url }}
{{- include "rankwatch.secretEnv" (list "redis_ca" .Values.redis.existingSecret "ca.crt" true) }}
{{- end }}
{{- end }}

{{/* What every pod of the chart has. Takes (list $ UID). */}}
{{- define "rankwatch.podDefaults" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsUser: {{ last . }}
  runAsGroup: {{ last . }}
  {{- if last . }}
  runAsNonRoot: true
  fsGroup: {{ last . }}
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "rankwatch.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes (list $ VALUES COMPONENT), as does the next. */}}
{{- define "rankwatch.podMetadata" -}}
{{- $root := first . -}}
{{- $labels := include "rankwatch.labels" (list $root (last .)) | fromYaml -}}
{{- $checksum := dict "checksum/config" (include "rankwatch.settings" $root | sha256sum) -}}
labels:
  {{- merge $labels (index . 1).podLabels | toYaml | nindent 2 }}
annotations:
  {{- merge $checksum (index . 1).podAnnotations | toYaml | nindent 2 }}
{{- end }}

{{- define "rankwatch.scheduling" -}}
{{- $values := index . 1 -}}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- if and (hasKey $values "replicas") (not $values.affinity) }}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              {{- include "rankwatch.selectorLabels" (list (first .) (last .)) | nindent 14 }}
{{- end }}
{{- end }}

{{/* What the containers that run rankwatch share. Takes (list $ VALUES IMAGE). */}}
{{- define "rankwatch.container" -}}
image: {{ include "rankwatch.image" . | quote }}
imagePullPolicy: {{ (last .).pullPolicy }}
command: [rankwatch]
workingDir: /tmp
terminationMessagePolicy: FallbackToLogsOnError
envFrom:
  - configMapRef:
      name: {{ include "rankwatch.fullname" (first .) }}-settings
resources:
  {{- toYaml (index . 1).resources | nindent 2 }}
{{- if (index . 1).kernelLog }}
securityContext: {privileged: true, readOnlyRootFilesystem: true}
{{- else }}
{{ include "rankwatch.containerSecurity" . }}
{{- end }}
{{- end }}

{{/* The actions that are on, with commas between them. */}}
{{- define "rankwatch.actionKinds" -}}
{{- $kinds := list -}}
{{- range list "event" "condition" "cordon" "evict" -}}
{{- if get $.Values.actions . }}{{ $kinds = append $kinds . }}{{ end -}}
{{- end -}}
{{ join "," $kinds }}
{{- end }}
