{{- if not .Values.redis.url }}
{{- $redis := .Values.trial.redis }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rankwatch.metadata" (list . "redis") | nindent 2 }}
spec:
  {{- include "rankwatch.trialSpec" (list . $redis "redis") | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "rankwatch.selectorLabels" (list . "redis") | nindent 8 }}
    spec:
      {{- include "rankwatch.podDefaults" (list . 999) | nindent 6 }}
      containers:
        - name: redis
          image: {{ $redis.image | quote }}
          {{- include "rankwatch.containerSecurity" . | nindent 10 }}
          command: [redis-server]
          # Eviction would silently drop snapshots and unsent alerts.
          args: [
            --appendonly, "yes", --save, "", --requirepass, $(REDISCLI_AUTH),
            --maxmemory, {{ $redis.maxMemory | quote }}, --maxmemory-policy, noeviction]
          # redis-cli, in the probe, reads this name.
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: {{ include "rankwatch.generated" . }}, key: redis-password}
          workingDir: /data
          ports:
            - {name: redis, containerPort: 6379}
          livenessProbe:
            tcpSocket: {port: redis}
            failureThreshold: 6
          # The port is open while the data is still loading.
          readinessProbe:
            exec:
              command: [redis-cli, -e, ping]
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml $redis.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
      {{- if not .Values.trial.persistence.enabled }}
      volumes:
        - {name: data, emptyDir: {sizeLimit: {{ $redis.size | quote }}}}
      {{- end }}
---
{{ include "rankwatch.trialService" (list . 6379 "redis") }}
{{- end }}
