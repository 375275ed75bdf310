# The whole pipeline with a job to watch. Start it, then open http://127.0.0.1:8080
#   docker compose -f docker/compose.yaml up --build
name: rankwatch

x-rankwatch: &rankwatch
  build: &build
    context: ..
    dockerfile: docker/Dockerfile
    target: full
  environment: &environment
    RANKWATCH_KAFKA: kafka:9092
    RANKWATCH_REDIS: redis://redis:6379/0
    RANKWATCH_PARTITIONS: "2"
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: on-failure

services:
  kafka:
    image: apache/kafka:4.3.1
    # One property given here discards all of the image's defaults.
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_HEAP_OPTS: -Xms128m -Xmx512m
    volumes: ["kafka:/var/lib/kafka/data"]

  redis:
    image: redis:7.4
    command: [--appendonly, "yes"]
    volumes: ["redis:/data"]

  worker:
    <<: *rankwatch
    command: [worker]
    environment:
      <<: *environment
      RANKWATCH_HEALTH_LISTEN: 127.0.0.1:8081
      RANKWATCH_SLACK_WEBHOOK: ${RANKWATCH_SLACK_WEBHOOK:-}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8081/readyz")
      interval: 5s
      start_period: 2m
    stop_grace_period: 30s
    depends_on: [kafka, redis]

  page:
    <<: *rankwatch
    # Without a token, since its port is published on loopback only.
    entrypoint: [env, RANKWATCH_API_IS_OPEN=true, rankwatch]
    command: [serve, --listen, "0.0.0.0:8080"]
    ports: ["127.0.0.1:${PAGE_PORT:-8080}:8080"]
    depends_on: [redis]

  # Each line on the job's input sets one rank's fault. It stays hung until it is stopped.
  job:
    <<: *rankwatch
    entrypoint: [sh, -c]
    command:
      - |
        {
          sleep 20; echo 2 SLOW
          sleep 30; echo 2 NONE
          sleep 30; echo 1 HANG
          sleep infinity
        } | python -m rankwatch.cli.demo_job /rankwatch/traces
    volumes: ["traces:/rankwatch/traces"]
    depends_on:
      worker: { condition: service_healthy }

  producer:
    <<: *rankwatch
    build:
      <<: *build
      target: sidecar
    command: [tail, /rankwatch/traces, --state-dir, /rankwatch/state]
    volumes: ["traces:/rankwatch/traces:ro", "state:/rankwatch/state"]
    # So that it stops first, and its goodbye tells the workers that the job was cancelled.
    depends_on: [kafka, job]

volumes:
  kafka:
  redis:
  traces:
  state:
