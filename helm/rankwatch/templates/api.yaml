{{- $api := .Values.api }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rankwatch.metadata" (list . "api") | nindent 2 }}
spec:
  replicas: {{ $api.replicas }}
  selector:
    matchLabels:
      {{- include "rankwatch.selectorLabels" (list . "api") | nindent 6 }}
  template:
    metadata:
      {{- include "rankwatch.podMetadata" (list . $api "api") | nindent 6 }}
    spec:
      {{- include "rankwatch.podDefaults" (list . 65532) | nindent 6 }}
      {{- include "rankwatch.scheduling" (list . $api "api") | trim | nindent 6 }}
      containers:
        - name: rankwatch-api
          args: [serve]
          {{- include "rankwatch.container" (list . $api .Values.image) | nindent 10 }}
          env:
            - name: RANKWATCH_LISTEN
              value: 0.0.0.0:8080
            {{- include "rankwatch.apiSecrets" . | trim | nindent 12 }}
            {{- with $api.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          # Stays ready without Redis, so that the page can say what is wrong.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- with $api.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $api.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rankwatch.metadata" (list . "api") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "rankwatch.selectorLabels" (list . "api") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}

{{- define "rankwatch.apiSecrets" }}
{{- include "rankwatch.redisSecrets" . }}
{{- include "rankwatch.secretEnv" (list "api_token" (include "rankwatch.tokenSecret" .) "token" false) }}
{{- if not (include "rankwatch.tokenSecret" .) }}
- {name: RANKWATCH_API_IS_OPEN, value: "true"}
{{- end }}
{{- include "rankwatch.secretEnv" (list "slack_signing_secret" .Values.slack.existingSecret "signing-secret" true) }}
{{- end }}
