# An example: copy it, and put in your own addresses. docs/deploy.md lists the Secrets that it needs.
image:
  repository: registry.example.com/rankwatch

settings:
  # Fixed once the topics exist, and the most workers that can share the load.
  partitions: 32
  replication: 3
  slack_channel: "#training-alerts"
  job_rules:
    - {jobs: "research/*", stall_min_s: 30}

kafka:
  bootstrap: kafka-0.example.com:9093,kafka-1.example.com:9093,kafka-2.example.com:9093
  tls: true
  saslMechanism: SCRAM-SHA-512
  existingSecret: rankwatch-kafka

redis:
  url: rediss://redis.example.com:6379/0
  existingSecret: rankwatch-redis

slack:
  existingSecret: rankwatch-slack

worker:
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 2Gi}
  autoscaling:
    enabled: true
    minReplicas: 3
    maxReplicas: 16

api:
  replicas: 2
  existingSecret: rankwatch-api

ingress:
  enabled: true
  host: rankwatch.example.com
  tlsSecret: rankwatch-tls

podDisruptionBudget:
  enabled: true

networkPolicy:
  # The namespaces of the Ingress controller and of Prometheus.
  apiFrom:
    - namespaceSelector:
        matchExpressions:
          - {key: kubernetes.io/metadata.name, operator: In, values: [ingress, monitoring]}

serviceMonitor:
  enabled: true

prometheusRule:
  enabled: true

injection:
  enabled: true

signing:
  enabled: true
  existingSecret: rankwatch-signer

sidecar:
  image:
    repository: registry.example.com/rankwatch-sidecar
  existingSecret: rankwatch-producer
