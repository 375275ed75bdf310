{{- if not .Values.kafka.bootstrap }}
{{- $kafka := .Values.trial.kafka }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rankwatch.metadata" (list . "kafka") | nindent 2 }}
spec:
  {{- include "rankwatch.trialSpec" (list . $kafka "kafka") | nindent 2 }}
  template:
    metadata:
      # No versions, so that an upgrade of the chart does not restart the broker.
      labels:
        {{- include "rankwatch.selectorLabels" (list . "kafka") | nindent 8 }}
    spec:
      {{- include "rankwatch.podDefaults" (list . 1000) | nindent 6 }}
      containers:
        - name: kafka
          image: {{ $kafka.image | quote }}
          {{- include "rankwatch.containerSecurity" . | nindent 10 }}
          # Given any property, the image discards all of its own defaults.
          env:
            - {name: CLUSTER_ID, value: cmFua3dhdGNoLXRyaWFsMQ}
            - {name: KAFKA_HEAP_OPTS, value: "-XX:MaxRAMPercentage=50"}
            - {name: KAFKA_NODE_ID, value: "1"}
            - {name: KAFKA_PROCESS_ROLES, value: "broker,controller"}
            - {name: KAFKA_LISTENERS, value: "PLAINTEXT://:9092,CONTROLLER://127.0.0.1:9093"}
            - name: KAFKA_ADVERTISED_LISTENERS
              value: PLAINTEXT://{{ include "rankwatch.kafkaAddress" . }}
            - name: KAFKA_LISTENER_SECURITY_PROTOCOL_MAP
              value: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
            - {name: KAFKA_CONTROLLER_LISTENER_NAMES, value: CONTROLLER}
            - {name: KAFKA_CONTROLLER_QUORUM_VOTERS, value: "1@127.0.0.1:9093"}
            # A folder of its own: Kafka takes a volume's lost+found for a damaged topic.
            - {name: KAFKA_LOG_DIRS, value: /var/lib/kafka/data/log}
            - {name: KAFKA_AUTO_CREATE_TOPICS_ENABLE, value: "false"}
            - {name: KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS, value: "1"}
            - {name: KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR, value: "1"}
            - {name: KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR, value: "1"}
            - {name: KAFKA_TRANSACTION_STATE_LOG_MIN_ISR, value: "1"}
            - {name: KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS, value: "0"}
            # Per partition. Two topics of eight partitions then stay near 5 GiB.
            - {name: KAFKA_LOG_RETENTION_BYTES, value: "268435456"}
            - {name: KAFKA_LOG_SEGMENT_BYTES, value: "67108864"}
          ports:
            - {name: kafka, containerPort: 9092}
          startupProbe:
            tcpSocket: {port: kafka}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            tcpSocket: {port: kafka}
            failureThreshold: 6
          readinessProbe:
            tcpSocket: {port: kafka}
          resources:
            {{- toYaml $kafka.resources | nindent 12 }}
          # The image writes its configuration at each start, and the JVM its logs and codecs.
          volumeMounts:
            - {name: data, mountPath: /var/lib/kafka/data}
            - {name: config, mountPath: /opt/kafka/config}
            - {name: logs, mountPath: /opt/kafka/logs}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, emptyDir: {}}
        - {name: logs, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- if not .Values.trial.persistence.enabled }}
        - {name: data, emptyDir: {sizeLimit: {{ $kafka.size | quote }}}}
        {{- end }}
---
{{ include "rankwatch.trialService" (list . 9092 "kafka") }}
{{- end }}
